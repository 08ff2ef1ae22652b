"""The NCA and MLKR solvers. Both predict each sample from the others by a softmax kernel."""
