"""Tasks: their losses, their metrics and their inference from a model and its labels."""
