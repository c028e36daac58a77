"""The arguments that several ops share: caches, scales, rows and indices."""
