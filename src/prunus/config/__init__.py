"""Validated arguments."""
