"""Export a model for serving without torchml, as ONNX or as a `torch.export` program."""

import json
import logging
import warnings
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import Dim

from torchml import estimators
from torchml.nn import MultiTaskMahalanobis
from torchml.nn.layers.linear_metric import LinearMetric
from torchml.storage.files import write_atomically

# A column's largest distance from zero, in units of the learned metric, for a float32 export.
# Rounding then moves an embedding by about 1e-4 of a unit.
_MAX_FLOAT32_OFFSET = 1e3


def export(model: Any, path: str | PathLike[str], example: Tensor | None = None) -> dict[str, Any]:
    """Write a model to an .onnx or .pt2 file, and a description of its input to PATH.json.

    The exported model maps a batch of any size, named "input", to "embeddings". Open a .pt2 with
    `torch.export.load(path).module()`. ONNX weights of over 1.5 GiB go to PATH.data.

    Args:
        model: An `ImageModel`, a `TableModel` or any module. A module keeps its dtype.
        path: The output file. Its suffix selects the format.
        example: A batch of inputs, required for a module that has no `preprocess`.

    Returns:
        The content of the .json: the "input" and "output" with their dtype and shape, and the
        "preprocessing". The exported file has it too, under the key "torchml".
    """
    if (path := Path(path)).suffix.lower() not in (".onnx", ".pt2"):
        raise ValueError(f"{path} must end in .onnx for ONNX, or in .pt2 for torch.export")
    is_module = isinstance(model, nn.Module)
    module, sample, steps = _prepare_module(model, example) if is_module else _prepare_table(model)
    inputs = torch.stack([sample, sample])  # A batch size of 1 would be exported as a constant.
    description: dict[str, Any] = {}
    for key, name, batch in ("input", "input", inputs), ("output", "embeddings", module(inputs)):
        dtype = str(batch.dtype).removeprefix("torch.")
        description[key] = {"name": name, "dtype": dtype, "shape": ["batch", *batch.shape[1:]]}
    description["output"]["distance"], description["preprocessing"] = "Euclidean", steps
    text = json.dumps(description, indent=2, ensure_ascii=False)
    with ExitStack() as stack, warnings.catch_warnings(), write_atomically(path) as temporary_path:
        # The exporter logs its progress, and warns about its own use of deprecated torch APIs.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        program: Any = torch.export.export(module, (inputs,), dynamic_shapes=({0: Dim.DYNAMIC},))
        if path.suffix.lower() == ".pt2":
            torch.export.save(program, temporary_path, extra_files={"torchml": text})
        else:
            names: Any = {"input_names": ["input"], "output_names": ["embeddings"]}
            shapes = ({0: "batch"},)
            program = torch.onnx.export(program, dynamic_shapes=shapes, verbose=False, **names)
            program.model.metadata_props["torchml"] = text
            program.save(temporary_path, external_data=False)
        Path(f"{temporary_path}.json").write_text(text + "\n", encoding="utf-8")
    return description


class _TableEmbedding(nn.Module):
    """Imputes each NaN with its column's median, and applies the learned linear map, if any."""

    def __init__(self, medians: np.ndarray, components: np.ndarray | None) -> None:
        super().__init__()
        self.medians = nn.Buffer(torch.tensor(medians))
        self.components = None if components is None else nn.Buffer(torch.tensor(components))

    def forward(self, features: Tensor) -> Tensor:
        imputed = torch.where(features.isnan(), self.medians, features)
        return imputed if self.components is None else imputed @ self.components.mT


class _FrozenMetric(nn.Module):
    """A metric layer as one constant matrix. Like the layer, it returns its input's dtype."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.num_tasks = getattr(layer, "num_tasks", 0)
        matrices = [layer.components(task) for task in range(self.num_tasks)]
        self.weight = nn.Parameter(torch.cat(matrices or [layer.components()]).detach())

    def forward(self, features: Tensor, task: Any = None) -> Tensor:
        output = nn.functional.linear(features.to(self.weight.dtype), self.weight)
        if self.num_tasks:
            output = output.unflatten(-1, (self.num_tasks, self.out_features))
        if isinstance(task, Tensor):
            indices = task.long()[..., None, None].expand_as(output[..., :1, :])
            output = output.gather(-2, indices).squeeze(-2)
        elif task is not None:
            output = output[..., task, :]
        return output.to(features.dtype) if features.is_floating_point() else output


def _prepare_table(model: Any) -> tuple[nn.Module, Tensor, Any]:
    """Return an equivalent module, one input sample, and the preprocessing's description."""
    if not isinstance(model, estimators.TableModel):
        raise ValueError("model must be a module or a TableModel. Use to_module(torch.float64)")
    columns = model.columns
    inputs: Any = [{"column": name, "if_missing": value} for name, value in columns.medians.items()]
    for name, categories in columns.categories.items():
        inputs += [{"column": name, "equals": category} for category in categories]
    steps = ["Pass the columns in the listed order, unscaled, with NaN for a missing number"]
    if columns.categories:
        form = "in Unicode form NFC" if columns.case_sensitive else "case-folded, in form NFKC"
        steps += [f"For `equals`, pass 1 if the cell has that text, stripped and {form}, or else 0"]
    medians = np.array([column.get("if_missing", 0.0) for column in inputs])
    components = None if model.estimator is None else model.estimator.components_
    # Euclidean distance has no learned scale that could show whether float32 is enough.
    needs_float64 = components is None or (
        (np.abs(medians) * np.linalg.norm(components, axis=0)).max() > _MAX_FLOAT32_OFFSET
    )
    dtype = torch.float64 if needs_float64 else torch.float32
    module = _TableEmbedding(medians, components).to(dtype).eval()
    return module, module.medians, {"steps": steps, "columns": inputs}


def _prepare_module(model: nn.Module, example: Tensor | None) -> tuple[nn.Module, Tensor, Any]:
    """Return an exportable copy on the CPU, one input sample, and the preprocessing, if any."""
    preprocess: Any = getattr(model, "preprocess", None)
    if example is None and preprocess is None:
        raise ValueError("this module has no preprocess, so pass a batch of inputs as example=")
    module = _replace_metric_layers(deepcopy(model).cpu().eval()).requires_grad_(False)
    # `torch.export.save` warns about weights in any other memory format.
    module.to(memory_format=torch.contiguous_format)
    if example is None:
        example = next(module.parameters()).new_zeros(1, *preprocess.input_size)
    sample = torch.as_tensor(example)[0].cpu()
    return module, sample, preprocess and _describe_preprocessing(preprocess)


def _replace_metric_layers(module: nn.Module) -> nn.Module:
    """Replace each metric layer with a linear one, since ONNX has no Cholesky factorization."""
    # A layer that wraps another metric may be too wide for one dense matrix, so it is kept.
    layer_count = sum(isinstance(child, LinearMetric) for child in module.modules())
    if isinstance(module, LinearMetric | MultiTaskMahalanobis) and layer_count <= 1:
        return _FrozenMetric(module)
    for name, child in list(module._modules.items()):  # `named_children` skips a repeated layer.
        setattr(module, name, child if child is None else _replace_metric_layers(child))
    return module


def _describe_preprocessing(preprocess: Any) -> dict[str, Any]:
    """Return the steps as sentences, and their values under the keys of timm's data config."""
    _, height, width = preprocess.input_size
    resized_height, resized_width = (int(side / preprocess.crop_pct) for side in (height, width))
    size = f"a height of {resized_height} and a width of {resized_width}"
    target = f"to a short side of {resized_height}" if height == width else f"to cover {size}"
    resize = {
        "squash": f"to {size}",
        "border": f"to fit in {size}, keeping its aspect ratio and padding with the mean",
    }.get(preprocess.crop_mode, f"{target}, keeping its aspect ratio")
    color = "sRGB" if preprocess.apply_icc else "RGB with no ICC conversion"
    steps = [f"Read the image as 8-bit {color}, rotated by its EXIF tag, on white if transparent"]
    for kind, level in zip(("16-bit", "floating-point"), preprocess.white or (), strict=False):
        black, white = level if isinstance(level, tuple) else (0, level)
        steps[0] += f". Black to white is {black:g} to {white:g} in a {kind} image"
    steps.append(f"Resize it {resize}, with Pillow's {preprocess.interpolation} filter")
    if (resized_height, resized_width) != (height, width) or preprocess.crop_mode != "squash":
        steps.append(f"Center-crop it to a height of {height} and a width of {width}")
    mean, std = list(preprocess.mean), list(preprocess.std)
    steps.append(f"Divide by 255, subtract {mean}, and divide by {std}")
    return {"steps": [*steps, "Order the axes as (channel, height, width)"]} | asdict(preprocess)
