"""Functions of a symmetric matrix, f(A) = V·f(Λ)·Vᵀ, differentiable at repeated eigenvalues."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torchml.linalg.precision import disable_autocast
from torchml.linalg.products import congruence, precise_matmul, symmetrize

ElementwiseFunction = Callable[[Tensor], Tensor]


def logm(a: Tensor) -> Tensor:
    """Compute the matrix logarithm of the SPD matrices `a`, of shape (..., p, p)."""
    return _apply_to_eigenvalues(a, torch.log, torch.reciprocal, lambda x: -(x**-2))


def expm(a: Tensor) -> Tensor:
    """Compute the matrix exponential of the symmetric matrices `a`, of shape (..., p, p)."""
    return _apply_to_eigenvalues(a, torch.exp, torch.exp, torch.exp)


def sqrtm(a: Tensor) -> Tensor:
    """Compute the SPD square root of the SPD matrices `a`, of shape (..., p, p)."""
    return _apply_to_eigenvalues(a, torch.sqrt, lambda x: x.rsqrt() / 2, lambda x: -(x**-1.5) / 4)


def absm(a: Tensor) -> Tensor:
    """Compute V·|Λ|·Vᵀ for the symmetric matrices `a` = V·Λ·Vᵀ, of shape (..., p, p)."""
    return _apply_to_eigenvalues(a, torch.abs, torch.sign, torch.zeros_like)


def _apply_to_eigenvalues(a: Tensor, *derivatives: ElementwiseFunction) -> Tensor:
    return _SpectralDerivative.apply(derivatives, *torch.linalg.eigh(symmetrize(a.detach())), a)


def _divided_difference(derivatives: tuple[ElementwiseFunction, ...], *points: Tensor) -> Tensor:
    """f[x₀, …, xₙ] of sorted points. Its limit at a tie is f⁽ⁿ⁾/n!, which is f⁽ⁿ⁾/n for n ≤ 2."""
    if not (order := len(points) - 1):
        return derivatives[0](points[0])
    low, high = (_divided_difference(derivatives, *subset) for subset in (points[:-1], points[1:]))
    spacing, midpoint = points[-1] - points[0], torch.stack(points).mean(0)
    # The quotient is unreliable once either of its differences has lost most of its digits.
    tolerance = torch.finfo(spacing.dtype).eps ** (1 / 3)
    is_tied = spacing <= tolerance * midpoint.abs()
    is_tied = is_tied | ((high - low).abs() <= tolerance * low.abs())
    return torch.where(is_tied, derivatives[order](midpoint) / order, (high - low) / spacing)


class _SpectralDerivative(torch.autograd.Function):
    """f(A), or its derivative along one or two directions, by Daleckii and Krein's formula.

    Differentiating the eigenvectors instead would divide by zero at a repeated eigenvalue.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(derivatives: Any, eigvals: Tensor, eigvecs: Tensor, *matrices: Tensor) -> Tensor:
        if len(matrices) > len(derivatives):
            raise NotImplementedError("matrix functions have first and second derivatives only")
        index = torch.arange(eigvals.shape[-1], device=eigvals.device)
        grid = torch.stack(torch.meshgrid([index] * len(matrices), indexing="ij")).sort(0).values
        differences = _divided_difference(derivatives, *(eigvals[..., indices] for indices in grid))
        with disable_autocast(eigvals):
            directions = [congruence(direction, eigvecs.mT) for direction in matrices[1:]]
            if not directions:
                return symmetrize(precise_matmul(eigvecs * differences.unsqueeze(-2), eigvecs.mT))
            if len(directions) == 1:
                return congruence(differences * directions[0], eigvecs)
            second_order = torch.einsum("...ikj,...ik,...kj->...ij", differences, *directions)
            return congruence(2 * second_order, eigvecs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.derivatives = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # ⟨grad, Dⁿf(A)[E₁, …, Eₙ]⟩ is symmetric in grad and the directions.
        return None, None, None, *_differentiate_inputs(ctx, repeat(grad))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Any:
        return sum(_differentiate_inputs(ctx, tangents[3:]))


def _differentiate_inputs(ctx: Any, deltas: Iterable[Tensor]) -> list[Tensor]:
    """Differentiate with respect to A and to each direction, along its entry of `deltas`."""
    eigvals, eigvecs, a, *directions = ctx.saved_tensors
    subsets = [directions, *(directions[:i] + directions[i + 1 :] for i in range(len(directions)))]
    derivative = partial(_SpectralDerivative.apply, ctx.derivatives, eigvals, eigvecs, a)
    return [derivative(delta, *subset) for subset, delta in zip(subsets, deltas, strict=False)]
