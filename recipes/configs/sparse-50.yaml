# Float weights, with half of the inputs dropped. First run: qat calibrate sparsity --target 0.5
weights: none
sparsity: sparsity.json
stages: [initialise, train]
steps: 300
