"""Working through a model one block at a time."""
