"""Select up to four stages of a network, and read their feature maps during a forward pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from math import log
from threading import get_ident
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.nn.functional import layer_norm

from torchml.training.backbone.pooling import pool_feature_map

STAGE_COUNT = 4


class TimmStages(NamedTuple):
    """The stages of a timm model, which `forward_intermediates` arranges as feature maps.

    Attributes:
        indices: The `indices` argument of `forward_intermediates`.
        has_tokens: Whether the model is a transformer whose blocks output token sequences.
    """

    indices: list[int]
    has_tokens: bool

    @classmethod
    def from_network(cls, network: Any, images: Tensor) -> Self:
        """Select the stages by running `network` on `images` (batch_size, 3, height, width)."""
        output, feature_maps = network.forward_intermediates(images)
        areas = [feature_map.shape[2:].numel() for feature_map in feature_maps]
        indices = _find_resolution_ends(areas)
        if not indices:
            # The patch embedding and the final norm count toward the depth, as in `HookedStages`.
            depths = _space_evenly(len(areas) + 2)
            indices = sorted({min(max(depth - 1, 0), len(areas) - 1) for depth in depths})
        # A multi-branch transformer, such as CrossViT, returns a list of token sequences.
        return cls(indices, has_tokens=not isinstance(output, Tensor) or output.ndim == 3)

    def run_network(self, network: Any, images: Tensor) -> tuple[Tensor, list[list[Tensor]]]:
        """Return `network(images)`, and the pooled blocks of each stage's feature map."""
        output, feature_maps = network.forward_intermediates(images, indices=self.indices)
        feature_maps = [feature_map.permute(0, 2, 3, 1) for feature_map in feature_maps]
        if self.has_tokens:
            feature_maps = map(_normalize_tokens, feature_maps)
        stages = list(map(pool_feature_map, feature_maps))
        return network.forward_head(output), stages


class StageOutput(NamedTuple):
    """The submodule that ends a stage, and its output's layout.

    The layout is "channels first", "channels last" or "tokens".
    """

    path: str
    layout: str

    def to_feature_map(self, output: Tensor, image_size: Sequence[int]) -> Tensor:
        """Arrange the submodule's `output` as (batch_size, height, width, channels)."""
        if self.layout != "tokens":
            return output if self.layout == "channels last" else output.permute(0, 2, 3, 1)
        # The last tokens fill the finest possible patch grid. Class tokens precede them.
        grids = ((image_size[0] // patch, image_size[1] // patch) for patch in count(1))
        height, width = next(grid for grid in grids if grid[0] * grid[1] <= output.shape[1])
        patches = output[:, output.shape[1] - height * width :]
        return _normalize_tokens(patches.unflatten(1, (height, width)))


class HookedStages(NamedTuple):
    """The stages of a torchvision model or of `Backbone(legacy_stages=True)`, read by hooks."""

    outputs: list[StageOutput]

    @classmethod
    def from_network(cls, network: nn.Module, images: Tensor, is_legacy: bool) -> Self:
        """Select the stages by running `network` on `images` (batch_size, 3, height, width).

        With `is_legacy`, each layout is inferred from the output's shape.
        """
        image_size, calls = images.shape[2:], list[tuple[StageOutput, int]]()
        is_swin = type(network).__name__ == "SwinTransformer"

        def record_output(path: str, output: Any) -> None:
            if not isinstance(output, Tensor) or output.ndim not in (3, 4):
                return
            # torchvision's Swin is channels-last from its patch embedding to its `permute`.
            is_last = is_swin and path not in ("features.0.0", "permute", "avgpool")
            if is_legacy and output.ndim == 4:
                # The spatial axes are the pair that matches the image's aspect ratio better.
                ratios = [output.shape[axis] / output.shape[axis + 1] for axis in (1, 2)]
                errors = [abs(log(ratio * image_size[1] / image_size[0])) for ratio in ratios]
                is_last = errors[0] < errors[1]
            layout = "channels last" if is_last else "channels first"
            stage = StageOutput(path, "tokens" if output.ndim == 3 else layout)
            if (area := stage.to_feature_map(output, image_size).shape[1:3].numel()) > 1:
                calls.append((stage, area))

        _run_with_hooks(network, images, list(_iterate_block_paths(network)), record_output)
        paths = [stage.path for stage, _ in calls]
        calls = [(stage, area) for stage, area in calls if paths.count(stage.path) == 1]
        stages = [stage for stage, _ in calls]
        indices = _find_resolution_ends([area for _, area in calls])
        if not indices:
            stages = [s for s in stages if list(network.get_submodule(s.path).parameters())]
            indices = [index for index in range(len(stages)) if index in _space_evenly(len(stages))]
        return cls([stages[index] for index in indices])

    def run_network(self, network: Any, images: Tensor) -> tuple[Tensor, list[list[Tensor]]]:
        """Return `network(images)`, and the pooled blocks of each stage's feature map."""
        outputs, stages = {stage.path: stage for stage in self.outputs}, []

        def pool_output(path: str, output: Tensor) -> None:
            # A later in-place operation must not change what autograd saves here.
            output = output.clone() if output.requires_grad else output
            stages.append(pool_feature_map(outputs[path].to_feature_map(output, images.shape[2:])))

        return _run_with_hooks(network, images, list(outputs), pool_output), stages


def _find_resolution_ends(areas: list[int]) -> list[int]:
    """Return the last index at each of the last four resolutions, or [] with fewer than three."""
    last_indices = {area: index for index, area in enumerate(areas) if area > 1}
    return list(last_indices.values())[-STAGE_COUNT:] if len(last_indices) > 2 else []


def _space_evenly(block_count: int) -> list[int]:
    """Return the index of the last block of each quarter."""
    return [block_count * stage // STAGE_COUNT - 1 for stage in range(1, STAGE_COUNT + 1)]


def _normalize_tokens(tokens: Tensor) -> Tensor:
    """A few high-norm tokens of a transformer would otherwise dominate the pooling."""
    return layer_norm(tokens, tokens.shape[-1:])


def _run_with_hooks(network: nn.Module, images: Tensor, paths: list[str], callback: Any) -> Tensor:
    """Return `network(images)`, and pass the outputs of the submodules `paths` to `callback`."""
    thread_id = get_ident()

    def run_hook(path: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if get_ident() == thread_id:  # Other threads may run the network while it has these hooks.
            callback(path, output)

    with ExitStack() as hooks:
        for path in paths:
            module = network.get_submodule(path)
            hooks.enter_context(module.register_forward_hook(partial(run_hook, path)))
        return network(images)


def _iterate_block_paths(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the paths of the child modules, recursing into containers."""
    for name, child in module.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList) or name == "encoder":
            yield from _iterate_block_paths(child, f"{prefix}{name}.")
        else:
            yield prefix + name
