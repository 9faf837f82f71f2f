"""End-to-end training: the loop, its checkpoints, and the engines that divide it."""
