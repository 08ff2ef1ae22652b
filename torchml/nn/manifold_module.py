"""Modules whose precision and manifold parameters survive casting, moving and loading."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchml.linalg import promote_to_float32
from torchml.manifolds import FramedManifold, ManifoldParameter
from torchml.private_api.transformers_internals import HF_INITIALIZED_FLAG


class SelfInitializingModule(nn.Module):
    """Initializes its tensors that transformers' `from_pretrained` found no checkpoint entry for.

    That function builds a model on the meta device and assigns empty tensors to the missing
    entries. It initializes only the module types that it knows, and then marks every module and
    every loaded tensor with `_is_hf_initialized`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._was_built_on_meta = torch.get_default_device().type == "meta"

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 also needs this override, or it bypasses `register_parameter`."""
        if isinstance(value, Tensor) and vars(self).get("_was_built_on_meta") and not value.is_meta:
            self._may_be_empty = True
        super().__setattr__(name, value)
        if name == HF_INITIALIZED_FLAG and vars(self).pop("_may_be_empty", False):
            self._was_built_on_meta = False
            self._reset_missing_tensors()

    @torch.no_grad()
    def _reset_missing_tensors(self) -> None:
        tensors = [*self.parameters(recurse=False), *self.buffers(recurse=False)]
        loaded = [(x, x.clone()) for x in tensors if getattr(x, HF_INITIALIZED_FLAG, False)]
        if len(loaded) < len(tensors):
            self.reset_parameters()
            for tensor, value in loaded:
                tensor.copy_(value)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._was_built_on_meta = self._may_be_empty = False
        super()._load_from_state_dict(*args)


class FullPrecisionModule(SelfInitializingModule):
    """Stays in float32 when the model around it is cast by `half()` or `bfloat16()`.

    Rounding to half precision can push an SPD matrix out of the cone, and stalls a running mean.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def convert_tensor(tensor: Tensor) -> Tensor:
            is_half = (converted := fn(tensor)).dtype in (torch.float16, torch.bfloat16)
            return tensor.to(converted.device, torch.float32) if is_half else converted

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(convert_tensor, recurse=False)


class ManifoldModule(FullPrecisionModule):
    """Keeps its manifold parameters on their manifolds.

    torch replaces a `ManifoldParameter` by a `Parameter` in `to("meta")`, `to_empty` and
    `load_state_dict(assign=True)`, and FSDP2 by a `DTensor`, after which an optimizer would treat
    it as a Euclidean parameter.
    """

    def __init__(self) -> None:
        super().__init__()
        self._manifolds: dict[str, FramedManifold] = {}

    def _register_manifold_parameter(self, name: str, value: Tensor, manifold: Any) -> None:
        self._manifolds[name] = manifold
        self.register_parameter(name, nn.Parameter(value))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._restore_manifolds()

    def _restore_manifolds(self) -> None:
        for name, manifold in self._manifolds.items():
            parameter: Any = self._parameters.get(name)
            if hasattr(parameter, "device_mesh"):
                parameter.manifold = manifold
            elif type(parameter) in (nn.Parameter, ManifoldParameter):
                # In place, so that an optimizer or a tied module that holds it sees the change.
                parameter.__class__ = ManifoldParameter
                parameter.manifold = manifold
                if parameter.itemsize < 4:
                    parameter.data = promote_to_float32(parameter.data)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._restore_manifolds()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for name, manifold in self._manifolds.items():
            saved, current = state_dict.get(key := prefix + name), getattr(self, name)
            # torch itself reports a missing entry or a wrong shape.
            if isinstance(saved, Tensor) and saved.shape == current.shape:
                require_on_manifold(manifold, saved.to(current.dtype), f"the saved {key!r}")
                if not saved.is_meta:
                    state_dict[key] = manifold.admit(promote_to_float32(saved))
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._restore_manifolds()


def require_on_manifold(manifold: FramedManifold, value: Tensor, name: str) -> None:
    """Raise a `ValueError` that refers to `value` as `name`, unless it lies on `manifold`."""
    if not value.is_meta and (reason := manifold.fault(value.detach())):
        raise ValueError(
            f"{name} must be symmetric positive definite, but {reason}. "
            f"torchml.manifolds.{manifold.name}().projx turns a finite matrix into a valid one"
        )
