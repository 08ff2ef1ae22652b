import torch

from torchml.solvers.lbfgs import LBFGS


def test_lbfgs_minimizes_rosenbrock_after_history_buffer_wraps():
    def rosenbrock(point):
        x = point.clone().requires_grad_()
        value = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()
        return value.item(), torch.autograd.grad(value, x)[0]

    optimizer = LBFGS(rosenbrock, torch.full((20,), 0.1, dtype=torch.float64))
    for _ in range(150):
        optimizer.step()
    assert (optimizer.point - 1).abs().max() < 1e-6
