"""The budget solver and its cost models."""
