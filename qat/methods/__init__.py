"""Ways to win back what rounding loses."""
