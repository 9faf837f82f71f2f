"""Small parts that every tier uses: files, batches, tensors, devices and progress bars."""
