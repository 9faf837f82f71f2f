"""What a model is made of: its stacks of blocks, their matrices, and the table of families."""
