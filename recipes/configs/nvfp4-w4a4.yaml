# NVFP4 weights and inputs, with the static and shared scales of a standard server.
# With a narrow --data, add --mix 0.5: this config wins back the least on other text.
weights: nvfp4
inputs: nvfp4
seq_len: 512
batch_size: 1
calibration_tokens: 49152
fisher_tokens: 16384
sample_tokens: 49152
steps: 80
