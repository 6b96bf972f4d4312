"""Activation and gradient statistics."""
