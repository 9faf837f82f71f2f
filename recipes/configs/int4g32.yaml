# 4-bit integer weights in groups of 32. Any standard server runs the result.
weights: int4g32
seq_len: 512
batch_size: 1
calibration_tokens: 32768
steps: 32
mix: 0
