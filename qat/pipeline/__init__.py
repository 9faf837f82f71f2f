"""A run as a list of stages over one model, whose place is decided once."""
