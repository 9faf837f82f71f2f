"""What llama.cpp computes for each family of models, declared in the terms of `base`."""
