"""Closed-form refit and training."""
