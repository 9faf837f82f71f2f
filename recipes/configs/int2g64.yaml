# 2-bit integer weights in groups of 64. It goes on gaining from more steps.
weights: int2g64
seq_len: 512
batch_size: 1
calibration_tokens: 24576
fisher_tokens: 8192
sample_tokens: 65536
steps: 200
