# Weights of -1, 0 and 1, with a scale for each row. It goes on gaining from more steps.
weights: ternary
seq_len: 512
batch_size: 1
calibration_tokens: 24576
fisher_tokens: 8192
sample_tokens: 65536
steps: 80
