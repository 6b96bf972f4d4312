"""Exact zero-norm regularization."""
