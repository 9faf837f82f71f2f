# Mixed precision, calibrated sparsity and quantized gradients together. First run:
#   qat calibrate mixfp --weights mxfp4
#   qat calibrate sparsity --target 0.3
weights: mxfp4
inputs: mxfp4
grads: mxfp8:rceil
ranking: mix_fp/mixfp_err_mxfp4.json
high_format: mxfp8
high_ratio: 0.25
sparsity: sparsity.json
steps: 30
mix: 0
