"""Opens and saves models: pretrained checkpoints, their side files, and our own formats."""
