"""Batches: unpacking, sample layout, sampling and output access."""
