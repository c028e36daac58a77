"""Turns a kernel's description into a loaded library. Knows no op."""
