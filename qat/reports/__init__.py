"""The types of a run's results, and the tables, sentences, charts and pages that show them."""
