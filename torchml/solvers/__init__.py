"""Full-batch solvers: tensors in, a `Solution` out. The estimators validate their input."""
