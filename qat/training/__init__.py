"""The run behind `qat train`: its folder, processes, stages, loop and checkpoints."""
