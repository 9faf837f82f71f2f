"""Where weights are kept: pretrained folders, our own formats, and the stores that load a block."""
