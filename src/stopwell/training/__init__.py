"""The training loop, and the members, checkpoints and workers around it."""
