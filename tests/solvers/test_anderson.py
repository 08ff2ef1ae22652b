import torch

from torchml.solvers.anderson import AndersonAccelerator


def test_affine_fixed_point_converges_in_dimension_plus_two_steps():
    coefficients = torch.tensor([0.99, -1.5, 0.5], dtype=torch.float64)
    accelerator, x = AndersonAccelerator(), torch.zeros_like(coefficients)
    for _ in range(5):
        output = coefficients * x + 1
        x = accelerator.extrapolate(output, output - x)
    torch.testing.assert_close(x, 1 / (1 - coefficients), rtol=1e-4, atol=0)
