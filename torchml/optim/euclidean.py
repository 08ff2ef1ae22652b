"""AdamW's update of Euclidean parameters."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from torchml.optim.riemannian import Group, State, initialize_state
from torchml.private_api.torch_internals import has_fused_optimizer


def step_euclidean(states: dict[Any, State], group: Group, is_valid: Tensor | None) -> None:
    """Take torch's AdamW step, in one fused call for all parameters that support it.

    Args:
        states: Maps each parameter to its optimizer state.
        group: The parameter group.
        is_valid: In a capturable step, a boolean on the device that cancels the update if false.
    """
    entries_by_kernel: dict[bool, list[tuple[Tensor, ...]]] = {}
    for parameter, state in states.items():
        if not state:
            initialize_state(state, (), parameter, parameter)
        grad = parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad
        if fused := can_fuse(parameter):
            # The fused kernel iterates over memory, and a loaded state may have other strides.
            for name in ("exp_avg", "exp_avg_sq"):
                state[name] = _match_strides(state[name], parameter)
            grad = _match_strides(grad, parameter)
        state["step"] = state["step"].to(parameter.device if fused else "cpu")
        entry = parameter, grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
        entries_by_kernel.setdefault(fused, []).append(entry)
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
    options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False}
    for fused, entries in entries_by_kernel.items():
        parameters, grads, exp_avgs, exp_avg_sqs, steps = map(list, zip(*entries, strict=True))
        options["found_inf"] = None if is_valid is None else (~is_valid).float()
        options["has_complex"] = any(parameter.is_complex() for parameter in parameters)
        adamw(parameters, grads, exp_avgs, exp_avg_sqs, [], steps, fused=fused or None, **options)


def can_fuse(parameter: Tensor) -> bool:
    """Return whether torch's fused AdamW kernel can update `parameter`."""
    layouts = torch.contiguous_format, torch.channels_last
    is_dense = any(parameter.is_contiguous(memory_format=layout) for layout in layouts)
    is_real = type(parameter) in (Tensor, torch.nn.Parameter) and parameter.is_floating_point()
    return is_real and is_dense and has_fused_optimizer(parameter.device)


def _match_strides(values: Tensor, like: Tensor) -> Tensor:
    return values if values.stride() == like.stride() else torch.empty_like(like).copy_(values)
