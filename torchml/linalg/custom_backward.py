"""Custom backward passes for first-order gradients, with autograd for all other derivatives."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from torchml.linalg.precision import disable_autocast
from torchml.private_api.torch_internals import is_func_transform_active

# An output, and the function that maps its gradient to the gradient of the first input.
OutputWithBackward = tuple[Tensor, Callable[[Tensor], Tensor]]


def is_recomputing() -> bool:
    """Return whether activation checkpointing is recomputing a forward pass during backward."""
    return not torch.compiler.is_compiling() and ModuleTracker().is_bw


def custom_backward(function: Callable[..., OutputWithBackward]) -> Callable[..., Tensor]:
    """Decorate a function that returns `(output, backward_fn)`, so that it returns only `output`.

    Only the first argument is differentiated. `backward_fn` computes first-order reverse-mode
    gradients. Higher-order and forward-mode derivatives, `torch.func` and `torch.compile` use
    autograd on the function's operations instead.
    """

    @wraps(function)
    def wrapper(*args: Any) -> Tensor:
        if torch.compiler.is_compiling() or is_func_transform_active():
            return function(*args)[0]
        return _CustomBackwardFunction.apply(function, *args)

    return wrapper


class _CustomBackwardFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., OutputWithBackward], *args: Any) -> Tensor:
        ctx.save_for_backward(*[arg if isinstance(arg, Tensor) else None for arg in args])
        ctx.non_tensor_args = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.function, (output, ctx.backward_fn) = function, function(*args)
        return output.detach()  # Avoids the reference cycle output -> backward_fn -> output.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.non_tensor_args, strict=True)
        x, *constants = [non_tensor if tensor is None else tensor for tensor, non_tensor in saved]
        # Frees the closure's tensors. A second backward pass recomputes them.
        backward_fn, ctx.backward_fn = ctx.backward_fn, None
        with disable_autocast(x):
            if torch.is_grad_enabled():
                output, _ = ctx.function(x, *constants)
                (grad,) = torch.autograd.grad(output, x, grad, create_graph=True)
            else:
                grad = (backward_fn or ctx.function(x, *constants)[1])(grad)
        return None, grad, *[None] * len(constants)
