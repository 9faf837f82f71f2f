# Float weights, with half of the inputs dropped. First run: qat calibrate sparsity --target 0.5
weights: none
sparsity: sparsity.json
stages: [reshape, train]
batch_size: 1
steps: 250
lr_scale: 0.45
mix: 0
