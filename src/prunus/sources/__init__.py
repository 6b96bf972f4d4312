"""Resolve the model and data specifications of the command line."""
