# 4-bit integer weights in groups of 32. Any standard server runs the result.
weights: int4g32
seq_len: 512
stages: [reshape, initialise]
calibration_tokens: 65536
fisher_tokens: 16384
sample_tokens: 65536
