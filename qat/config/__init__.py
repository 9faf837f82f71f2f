"""What a user asks of a run, and the frozen config that follows from it."""
