"""One module for each command. Each imports torch only once its flags are read."""
