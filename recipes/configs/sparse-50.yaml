# Float weights, with half of the inputs dropped. First run: qat calibrate sparsity --target 0.5
weights: none
sparsity: sparsity.json
seq_len: 512
batch_size: 1
calibration_tokens: 8192
steps: 8
stages: [initialise, train]
