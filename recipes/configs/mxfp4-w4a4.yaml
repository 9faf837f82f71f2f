# MXFP4 weights and inputs. The rotation stays at run time.
weights: mxfp4
inputs: mxfp4
rotation: 64
seq_len: 512
batch_size: 1
calibration_tokens: 49152
fisher_tokens: 16384
sample_tokens: 65536
steps: 96
