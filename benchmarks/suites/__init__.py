"""One module for each table of results.

A module defines `CASES`, a dict of `Case` by name, and `COLUMNS`, a dict of format strings by
header, which are filled from each row. It may define `format_summary(results)`, which returns the
Markdown that follows its table, from the results by case and side.
"""
