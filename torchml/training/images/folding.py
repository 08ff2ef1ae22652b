"""Fold each evaluation-mode batch norm into the convolution before it."""

from copy import copy, deepcopy
from functools import cache, partial
from itertools import chain, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad

from torchml.linalg.precision import is_autocasting
from torchml.training.backbone import Backbone

# The relative difference that nondeterministic kernels may cause between two forward passes.
_TOLERANCE = 1e-3
# The largest output map that a CPU trains through im2col, which holds one copy per kernel tap.
_MAX_IM2COL_AREA = 64


def fold_batch_norms(backbone: Backbone) -> Backbone:
    """Return a faster view of `backbone` with the same outputs and gradients, within rounding.

    The view shares the parameters and buffers, and has the same state dict, so training it trains
    `backbone`. It is valid until a frozen parameter or a batch norm's mode or statistics change.
    """
    shared = {id(tensor): tensor for tensor in chain(backbone.parameters(), backbone.buffers())}
    network = deepcopy(backbone.network, shared)
    sample = torch.randn(2, *backbone.preprocess.input_size, generator=torch.Generator())
    for conv, norm in _find_foldable_pairs(network, sample.to(next(backbone.parameters()))).items():
        get_weights: Any = partial(_fold_weights, conv, norm)
        if not any(p.requires_grad for p in chain(conv.parameters(), norm.parameters())):
            get_weights = cache(get_weights)
        conv.forward = partial(_apply_convolution, conv, get_weights)
        norm.forward = nn.Sequential(*norm.children()).forward  # timm's include an activation.
    return replace_submodule(backbone, "network", network)


def replace_submodule[M: nn.Module](module: M, name: str, submodule: nn.Module) -> M:
    """Return a shallow copy of `module` whose child `name` is `submodule`."""
    module = copy(module)
    module._modules = module._modules | {name: submodule}
    return module


@torch.no_grad()
def _find_foldable_pairs(network: nn.Module, images: Tensor) -> dict[Any, Any]:
    """Map convolutions to the batch norms that alone consume their outputs."""
    from timm.layers import BatchNormAct2d  # Slow to import.

    modules = list(network.modules())
    convs = [m for m in modules if type(m) is nn.Conv2d and m.padding_mode == "zeros"]
    norms = [m for m in modules if type(m) in (nn.BatchNorm2d, BatchNormAct2d)]
    if not (norms := [m for m in norms if m.affine and m.track_running_stats and not m.training]):
        return {}
    calls: list[tuple[nn.Module, Tensor]] = []
    hooks = [m.register_forward_hook(lambda m, _, out: calls.append((m, out))) for m in convs]
    hooks += [m.register_forward_pre_hook(lambda m, x: calls.append((m, x[0]))) for m in norms]
    expected = network(images)
    pairs = {a: b for (a, x), (b, y) in pairwise(calls) if x is y and a in convs and b in norms}
    # The two negations cancel, unless an output is also used elsewhere, as by a skip connection.
    hooks += [conv.register_forward_hook(lambda _, __, output: -output) for conv in pairs]
    hooks += [norm.register_forward_pre_hook(lambda _, x: -x[0]) for norm in pairs.values()]
    error = (network(images) - expected).norm()
    for hook in hooks:
        hook.remove()
    return pairs if error <= _TOLERANCE * expected.norm() else {}


def _fold_weights(conv: Any, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
    return (conv.weight * scale.view(-1, 1, 1, 1)).to(dtype), (norm.bias - mean * scale).to(dtype)


def _apply_convolution(conv: Any, get_weights: Any, inputs: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype(inputs.device.type) if is_autocasting(inputs) else inputs.dtype
    weight, bias = get_weights(dtype)
    is_small = inputs.shape[2:].numel() <= _MAX_IM2COL_AREA * prod(conv.stride)
    is_dense = conv.groups == 1 and conv.dilation == (1, 1) and isinstance(conv.padding, tuple)
    if weight.is_cpu and weight.requires_grad and dtype == torch.float32 and is_small and is_dense:
        # On small maps, oneDNN's weight gradient takes about 3 times as long as a matrix product.
        pad_y, pad_x = conv.padding
        patches = pad(inputs.movedim(1, -1), (0, 0, pad_x, pad_x, pad_y, pad_y))
        for axis in (0, 1):
            patches = patches.unfold(axis + 1, conv.kernel_size[axis], conv.stride[axis])
        patches, weight = patches.movedim(3, -1).flatten(3), weight.movedim(1, -1).flatten(1)
        return linear(patches, weight, bias).movedim(-1, 1)
    return conv2d(inputs, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
