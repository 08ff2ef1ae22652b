"""AdamW for Euclidean and manifold parameters together."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim.optimizer import Optimizer, ParamsT

from torchml.devices import deferred_checks
from torchml.devices.error_flags import ErrorFlags, assign_parameters
from torchml.linalg import disable_autocast
from torchml.manifolds import FramedManifold
from torchml.optim import riemannian
from torchml.optim.euclidean import can_fuse, step_euclidean
from torchml.optim.riemannian import Group, get_gradient_mask, has_cached_factor, refresh_factor
from torchml.optim.shards import gather_parameter, gather_shards, is_sharded, scatter_parameter
from torchml.private_api.torch_internals import get_version

_NAN_GRADIENT = "contains NaN or infinite values. Check the inputs; in float16, use a GradScaler"
_CHANGED_METRIC = "an SPD parameter changed outside the optimizer. Call optimizer.refresh_factors()"
_STALE_RATE = "before a capture, take an eager step, and call refresh_rates() after assigning 'lr'"


class RiemannianAdamW(Optimizer):
    """AdamW that keeps each `geoopt.ManifoldParameter` on its manifold.

    Euclidean parameters take the step of fused `torch.optim.AdamW`. An SPD matrix M = LᵀL takes an
    Adam step on its whitened gradient L·∇M·Lᵀ, scaled so that a learning rate that suits a backbone
    suits M at any dimension. In a stack of such matrices, those with no gradient (absent classes)
    keep their value and their momentum. Parameters on geoopt's other manifolds take geoopt's
    Riemannian Adam step.

    Args:
        params: Parameters or parameter groups, as for any torch optimizer.
        lr: The learning rate.
        betas: Decay rates of the gradient's running mean and mean square. The second is at most
            0.95 on torchml's manifolds.
        eps: Added to the denominator.
        weight_decay: Decoupled decay of Euclidean parameters. A manifold has no origin to decay to.
        maximize: Maximize the objective instead.
        capturable: Read nothing on the host, so that a CUDA graph can capture the step. The layers
            and losses that these parameters feed do the same. Each group's `"lr"` becomes a device
            tensor, and invalid input cancels the update: see `raise_pending_error`.

    Examples:
        >>> layer = torchml.nn.Mahalanobis(4)
        >>> optimizer = RiemannianAdamW(layer.parameters(), lr=1e-2)
        >>> layer(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> bool(torch.linalg.eigvalsh(layer.metric()).min() > 0)
        True
    """

    # Not None if `capturable`. Steps are then static: they read no tensor value on the host.
    _error_flags: ErrorFlags | None = None

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize})
        self.capturable = capturable

    @property
    def capturable(self) -> bool:
        """Whether the step reads nothing on the host. It can be changed between steps."""
        return self._error_flags is not None

    @capturable.setter
    def capturable(self, value: bool) -> None:
        if not (value and self._error_flags):  # Otherwise a graph may still use these tensors.
            self.raise_pending_error()
            self._error_flags = ErrorFlags() if value else None
            self._versions: dict[Tensor, int] = {}
            self._rates: list[Tensor] = []
        for group in self.param_groups:
            assign_parameters(group["params"], self._error_flags)
            group["lr"] = group["lr"] if value else float(group["lr"])

    def add_param_group(self, param_group: Group) -> None:
        group = self.defaults | param_group
        for name in ("lr", "weight_decay"):
            if not 0 <= group[name] < float("inf"):
                raise ValueError(f"{name} must be a non-negative number, not {group[name]}")
        if not group["eps"] > 0:
            raise ValueError(f"eps must be positive, not {group['eps']}")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}")
        super().add_param_group(param_group)
        assign_parameters(self.param_groups[-1]["params"], self._error_flags)

    def late_checks(self) -> AbstractContextManager[None]:
        """Return a context for a whole step, which defers the layers' and losses' checks to `step`.

        The host then need not synchronize between the forward and the backward pass. An error is
        still raised before this optimizer changes anything, so step any other optimizer after it.
        """
        return deferred_checks.defer_checks()

    def raise_pending_error(self, synchronize: bool = True) -> None:
        """Raise the error that made a capturable step cancel its update, if there is one.

        Every later update is canceled too, until the error has been raised. `step` calls this
        without synchronizing, but a graph replay runs no Python, so call it after each replay.

        Args:
            synchronize: Wait for the device. Otherwise only the steps that have finished count.
        """
        if self._error_flags:
            self._error_flags.raise_pending_error(synchronize)

    def refresh_rates(self) -> None:
        """Copy each newly assigned `group["lr"]` into the device tensor that a graph replay reads.

        torch's schedulers write to that tensor themselves, and an uncaptured `step` calls this.
        """
        for group, rate in zip(self.param_groups, self._rates, strict=False):
            if group["lr"] is not rate:
                if deferred_checks.is_capturing(rate):  # Every replay would reset the rate.
                    raise RuntimeError(_STALE_RATE)
                group["lr"] = rate.fill_(group["lr"])

    @torch.no_grad()
    def refresh_factors(self) -> None:
        """Refactor the SPD parameters, after changing one between graph replays or through `.data`.

        The state keeps each one's Cholesky factor. Only a capturable step cannot renew it itself.
        """
        for parameter, state in self.state.items():
            if "factor" in state:
                refresh_factor(parameter, state)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns.

        Raises:
            ValueError: If a gradient is not finite. No parameter has changed.
        """
        loss = None if closure is None else torch.enable_grad()(closure)()
        parameters = [p for g in self.param_groups for p in g["params"] if p.grad is not None]
        if self._error_flags and parameters:
            self._step_static(parameters, self._error_flags)
        else:
            self._step_eager(parameters)
        return loss

    def _step_eager(self, parameters: list[Any]) -> None:
        points = {p: gather_parameter(p) for p in parameters if hasattr(p, "manifold")}
        masks = {p: m for p, point in points.items() if (m := get_gradient_mask(point)) is not None}
        cached = [p for p in points if "point" in self.state[p]]
        is_changed = [(self.state[p]["point"] - points[p]).abs_().sum() != 0 for p in cached]
        with deferred_checks.defer_checks():
            _require_finite_gradients([p.grad for p in parameters])
            flags = deferred_checks.read_tensors(*masks.values(), *is_changed)
        host_masks = dict(zip(masks, flags, strict=False))
        current = {p for p, flag in zip(cached, flags[len(masks) :], strict=True) if not flag}
        for parameter, point in points.items():
            if has_cached_factor(point) and parameter not in current:
                refresh_factor(point, self.state[parameter])
        deferred_checks.read_tensors()  # Under `late_checks`, some checks may still be pending.
        self._step_groups(points, host_masks, None)
        for parameter, point in points.items():
            if point is not parameter:
                scatter_parameter(parameter, point)

    def _step_static(self, parameters: list[Any], flags: ErrorFlags) -> None:
        if not can_capture(parameters) or any(p.grad.is_sparse for p in parameters):
            raise ValueError(
                "capturable=True needs dense gradients, and parameters on one device that are "
                "unsharded, contiguous, real, and Euclidean or on one of torchml's manifolds"
            )
        deferred_checks.read_tensors()
        max_gradient = get_total_norm([p.grad for p in parameters if p.numel()], torch.inf)
        flags.record_check(max_gradient < torch.inf, f"a gradient {_NAN_GRADIENT}")
        points = {p: p for p in parameters if hasattr(p, "manifold")}
        for point in filter(has_cached_factor, points):
            if self._versions.get(point) != get_version(point):
                with deferred_checks.record_checks(flags.record_check):
                    refresh_factor(point, self.state[point])
            flags.record_check((self.state[point]["point"] == point).all(), _CHANGED_METRIC)
        is_valid = flags.publish_flags(max_gradient)
        masks = {p: get_gradient_mask(p) for p in points}
        masks = {p: is_valid if mask is None else mask & is_valid for p, mask in masks.items()}
        # The fused kernel takes a float32 rate. A scheduler updates a tensor in place.
        if len(self._rates) != len(self.param_groups) or self._rates[0].device != is_valid.device:
            self._rates = [is_valid.float() for _ in self.param_groups]
        self.refresh_rates()
        with deferred_checks.record_checks(flags.record_check):
            self._step_groups(points, masks, is_valid)
        self._versions = {point: get_version(point) for point in points}
        if not deferred_checks.is_capturing(is_valid):
            self.raise_pending_error(synchronize=False)

    def _step_groups(self, points: dict[Any, Any], masks: dict[Any, Any], is_valid: Any) -> None:
        """`points` maps each manifold parameter to its unsharded value, `masks` to what to step."""
        for group in self.param_groups:
            euclidean_states, updates = {}, defaultdict(list)
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                if (point := points.get(parameter)) is None:
                    euclidean_states[parameter] = state
                elif isinstance(point.manifold, FramedManifold):
                    update = riemannian.FramedUpdate(point, state, masks.get(parameter))
                    updates[point.manifold, point.device].append(update)
                else:
                    with disable_autocast(point):
                        riemannian.step_transported(point, state, group)
            for manifold_updates in updates.values():
                with disable_autocast(manifold_updates[0].parameter):
                    riemannian.step_framed(manifold_updates, group)
            step_euclidean(euclidean_states, group, is_valid)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_is_capturable": self.capturable}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` calls this too, and keeps the optimizer's own `capturable`."""
        is_capturable = state.pop("_is_capturable", self.capturable)
        super().__setstate__(state)
        self.capturable = is_capturable
        self._versions = {}
        self.refresh_rates()


def can_capture(parameters: list[Any]) -> bool:
    """Return whether `RiemannianAdamW(capturable=True)` can update these parameters."""
    return len({parameter.device for parameter in parameters}) == 1 and all(
        isinstance(p.manifold, FramedManifold) and not is_sharded(p)
        if hasattr(p, "manifold")
        else can_fuse(p)
        for p in parameters
    )


def _require_finite_gradients(grads: list[Tensor]) -> None:
    # The norm is a fast test. It can overflow, so a failure is confirmed on the entries.
    for sharded in (False, True):
        if values := [g._values() if g.is_sparse else g for g in grads if is_sharded(g) == sharded]:
            norm = gather_shards(get_total_norm(values))
            deferred_checks.queue_check(norm < torch.inf, partial(_raise_if_not_finite, values))


def _raise_if_not_finite(grads: list[Tensor]) -> None:
    for grad in grads:
        if not gather_shards(grad).isfinite().all():
            subject = f"a gradient of shape {tuple(grad.shape)}"
            raise ValueError(f"{subject} {_NAN_GRADIENT}. No parameter has changed")
