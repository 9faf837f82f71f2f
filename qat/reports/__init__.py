"""The pages, charts and comparisons that describe results."""
