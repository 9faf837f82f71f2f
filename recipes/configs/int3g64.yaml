# 3-bit integer weights in groups of 64.
weights: int3g64
seq_len: 512
batch_size: 1
calibration_tokens: 49152
fisher_tokens: 16384
sample_tokens: 65536
steps: 104
