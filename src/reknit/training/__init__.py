"""What runs inside a worker: the loop, the group, gradients, state, data and checkpoints."""
