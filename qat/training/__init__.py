"""End-to-end training. Start reading at `loop.py`.

- The loss: `terms`, `objective`, and `teacher` for the cached outputs of the float model.
- A step: `engines`, `pipeline` and `tensor_parallel` compute the gradients; `gradients` clips them
  and `optimizers` applies them. `recompute` saves memory, and `randomness` seeds each micro-batch.
- The processes: `world`, built on `launcher`, `parallel_modes` and `links`.
- Stopping and resuming: `checkpoints` and `signals`.
- Tokens that are new to a model: `untrained`, `token_rows` and `stopping`.
"""
