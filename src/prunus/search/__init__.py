"""Loops that meet the goals."""
