"""Rewinding with a gradient guide."""
