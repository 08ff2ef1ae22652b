"""Adam's update of manifold parameters."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchml.devices.deferred_checks import copy_to_device
from torchml.linalg import disable_autocast
from torchml.manifolds import SPD, FramedManifold, ManifoldParameter, UnitDetSPD
from torchml.manifolds.framed import clamp_scale

Group = dict[str, Any]
State = dict[str, Tensor]

# On raw features the whitened gradient falls by orders of magnitude as the metric converges, and a
# longer average of its square would stall the steps.
_MAX_BETA2 = 0.95
# The derivative along the scale, relative to the gradient's size, above which the loss depends on
# the scale. Lower mistakes bfloat16's rounding for a derivative; higher slows a loss that has one.
_MIN_SCALE_DERIVATIVE = 0.3


class FramedUpdate:
    """Adam's step on a `FramedManifold`, with the moments in tangent-space basis coordinates.

    Args:
        parameter: One point, or a stack of them.
        state: Its optimizer state.
        mask: The points to update, or None for all that the gradient lists. The points of a NumPy
            mask are gathered. Under a tensor mask all are computed, and the rest discarded.
    """

    def __init__(self, parameter: ManifoldParameter, state: State, mask: Any) -> None:
        self.parameter, self.state, self.manifold = parameter, state, parameter.manifold
        self.mask = mask if isinstance(mask, Tensor) else None
        stack_shape = parameter.shape[: parameter.ndim - self.manifold.ndim]
        if "step" not in state:
            initialize_state(state, stack_shape + (1,) * self.manifold.ndim, parameter, parameter)
        # Loading a state moves every entry to the parameter's device except this one.
        state["step"] = state["step"].to(parameter.device)
        self.index, self.grad = _select_active_points(parameter.grad, stack_shape, mask)

    def compute_points(self, group: Group) -> None:
        """Update the moments, and compute the new points and what is needed to rescale them."""
        manifold, state, index, grad = self.manifold, self.state, self.index, self.grad
        weight = None if self.mask is None else self.mask.to(grad.dtype)
        moments = {name: state[name][index] for name in ("step", "exp_avg", "exp_avg_sq")}
        betas = group["betas"][0], min(group["betas"][1], _MAX_BETA2)
        point_dims = tuple(range(-manifold.ndim, 0))
        # M = LᵀL moves twice as far as L, the weight that the learning rate refers to. A full
        # step's eigenvalues also grow with the root of the dimension, so above 16 they are capped.
        damping = min(1, (16 / grad.shape[-1]) ** 0.5) if manifold.ndim == 2 else 1
        self.rate = 2 * damping * _get_sign(group) * group["lr"]

        def apply_adam(gradient: Tensor) -> Tensor:
            # A finite gradient can still overflow when it is whitened or squared.
            limit = torch.finfo(gradient.dtype).max ** 0.45
            gradient = gradient.nan_to_num_().clamp_(-limit, limit)
            mean, rms, bias = _update_moments(gradient, gradient.square(), moments, betas, weight)
            # The geometric mean of a step size per entry, which amplifies noise in small
            # gradient entries, and one per matrix, which never amplifies a small feature.
            rms = rms.mul_(rms.mean(point_dims, keepdim=True)).sqrt_().add_(group["eps"])
            self.rms_trace = manifold.trace(rms) if weight is None else manifold.trace(rms) * weight
            return torch.div(mean, rms, out=rms).mul_(self.rate / bias)

        old_points = self.parameter[index]
        if has_cached_factor(self.parameter):
            self.factor, self.points = manifold.step_factor(state["factor"], grad, apply_adam)
        else:
            self.points = manifold.frame_step(old_points, grad, apply_adam)
        if index is not ...:
            for name, value in moments.items():
                state[name][index] = value
        # The derivative of the loss with respect to the log scale. The whitened gradient would omit
        # the diagonal margin that keeps a nearly singular matrix factorable.
        self.scale_derivative = (old_points * grad).sum(point_dims, keepdim=True).nan_to_num_()
        self.old_trace = manifold.trace(old_points)

    def write_points(self, denominator: Tensor, depends_on_scale: Tensor) -> None:
        """Correct the scale of the new points, and write them to the parameter."""
        manifold, points = self.manifold, self.points
        if not isinstance(manifold, UnitDetSPD):
            growth = (self.scale_derivative / denominator * self.rate).clamp_(-1, 1).exp_()
            ratio = clamp_scale(growth * self.old_trace) / manifold.trace(points)
            points.mul_(ratio.masked_fill_(depends_on_scale, 1))
        writes = [(self.parameter, points)]
        if has_cached_factor(self.parameter):
            factor = manifold.rescale_factor(self.factor, points)
            writes += [(self.state["factor"], factor), (self.state["point"], points)]
        for target, values in writes:
            if self.mask is None:
                target[self.index] = values
            else:
                torch.where(self.mask, values, target, out=target)


def initialize_state(state: State, step_shape: Any, mean_like: Tensor, square_like: Tensor) -> None:
    """Set Adam's step count and its two moments to zeros."""
    state["step"] = torch.zeros(step_shape, dtype=torch.float32)
    state["exp_avg"], state["exp_avg_sq"] = map(torch.zeros_like, (mean_like, square_like))


def get_gradient_mask(parameter: ManifoldParameter) -> Tensor | None:
    """Return which points of a stack have a gradient, or None for one point or a sparse grad."""
    grad, stack_ndim = parameter.grad, parameter.ndim - parameter.manifold.ndim
    is_sparse_stack = grad.is_sparse and grad.sparse_dim() == stack_ndim
    if is_sparse_stack or not stack_ndim or not isinstance(parameter.manifold, FramedManifold):
        return None
    point_dims = tuple(range(stack_ndim, parameter.ndim))
    return vector_norm(grad.to_dense(), dim=point_dims, keepdim=True) != 0


def has_cached_factor(parameter: Any) -> bool:
    """Return whether the state of `parameter` keeps its Cholesky factor from step to step."""
    return isinstance(getattr(parameter, "manifold", None), SPD) and parameter.ndim == 2


def refresh_factor(parameter: ManifoldParameter, state: State) -> None:
    """Make `state["factor"]` that of `parameter`, in place, if it differs from `state["point"]`."""
    with disable_autocast(parameter):
        factor = parameter.manifold.factorize_point(parameter)
    if "factor" not in state:
        state["factor"], state["point"] = factor.contiguous(), parameter.detach().clone()
    else:
        is_current = (state["point"] == parameter).all()
        torch.where(is_current, state["factor"], factor, out=state["factor"])
        state["point"].copy_(parameter)


def step_framed(updates: list[FramedUpdate], group: Group) -> None:
    """Take Adam's step on parameters that share a manifold, without letting their scale drift.

    Adam divides each entry by its own size, so a gradient that preserves the scale becomes a step
    that does not, and a scale-invariant loss never corrects it. Unless the loss clearly depends on
    the points' joint scale, each log tr X moves in proportion to its own derivative instead. With
    one denominator for all, these moves cancel where the derivatives do, as for M₀ + Mₜ.
    """
    if not (updates := [update for update in updates if update.grad.numel()]):
        return
    for update in updates:
        update.compute_points(group)
    rms_traces = _concatenate_flat([update.rms_trace for update in updates])
    denominator = rms_traces.sum() / rms_traces.sign().sum()  # That of a masked point is 0.
    derivative = _concatenate_flat([update.scale_derivative for update in updates]).sum()
    depends_on_scale = derivative.abs() > _MIN_SCALE_DERIVATIVE * denominator
    for update in updates:
        update.write_points(denominator, depends_on_scale)


def step_transported(parameter: ManifoldParameter, state: State, group: Group) -> None:
    """Take geoopt's Riemannian Adam step, which transports the momentum, on any manifold."""
    manifold = parameter.manifold
    gradient = manifold.egrad2rgrad(parameter, parameter.grad.to_dense())
    square = manifold.component_inner(parameter, gradient)
    if not state:
        initialize_state(state, (), parameter, square)
    mean, rms, bias = _update_moments(gradient, square, state, group["betas"], None)
    step = mean / rms.add_(group["eps"]) * (_get_sign(group) * group["lr"] / bias)
    point, state["exp_avg"] = manifold.retr_transp(parameter, step, state["exp_avg"])
    parameter.copy_(point)


def _select_active_points(grad: Tensor, stack_shape: Any, active_mask: Any) -> tuple[Any, Tensor]:
    """Return an index of the points to compute, and their dense gradients."""
    if stack_shape and active_mask is None:
        grad = grad.coalesce()
        return tuple(grad.indices()), grad.values()
    if not isinstance(active_mask, np.ndarray) or active_mask.all():
        return ..., grad.to_dense()
    index = tuple(copy_to_device(np.argwhere(active_mask.reshape(stack_shape)).T, grad.device))
    return index, grad.to_dense()[index]


def _update_moments(
    gradient: Tensor, square: Tensor, moments: State, betas: tuple[float, float], mask: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Return Adam's running mean, its unbiased root mean square, and the mean's bias correction.

    Where `mask` is 0, the moments stay as they are.
    """
    (beta1, beta2), weight = betas, 1 if mask is None else mask
    count = moments["step"].add_(weight).to(gradient)
    count = count if mask is None else count.clamp_min(1)
    mean = moments["exp_avg"].lerp_(gradient, (1 - beta1) * weight)
    mean_square = moments["exp_avg_sq"].lerp_(square, (1 - beta2) * weight)
    return mean, (mean_square / (1 - beta2**count)).sqrt_(), 1 - beta1**count


def _concatenate_flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten() for x in tensors]) if len(tensors) > 1 else tensors[0]


def _get_sign(group: Group) -> int:
    return 1 if group["maximize"] else -1
