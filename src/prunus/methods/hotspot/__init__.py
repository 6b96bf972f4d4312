"""Compression of the modules that are slow and have a small L1 norm."""
