"""The multi-task LMNN solvers, with a shared subspace or a common metric."""
