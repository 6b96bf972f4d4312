"""Trace a model, find its pruning groups, prune them and verify the result."""
