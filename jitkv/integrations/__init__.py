"""jitkv inside other libraries. Each integration needs its own extra."""
