# HiFloat4 weights and inputs. The rotation stays at run time.
weights: hif4
inputs: hif4
rotation: 64
seq_len: 512
batch_size: 1
calibration_tokens: 131072
fisher_tokens: 32768
sample_tokens: 65536
steps: 80
