"""The full-batch RGML solvers: the published gradient descent, and a faster profile method."""
