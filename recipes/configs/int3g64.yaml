# 3-bit integer weights in groups of 64.
weights: int3g64
seq_len: 512
batch_size: 1
calibration_tokens: 24576
steps: 24
mix: 0
