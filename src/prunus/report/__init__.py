"""The report: its schema, goal checks and rendering."""
