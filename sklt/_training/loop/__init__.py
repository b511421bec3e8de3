"""The training loop: batches, steps, optimizers, callbacks and checkpoints."""
