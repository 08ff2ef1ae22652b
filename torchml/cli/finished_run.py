"""The commands that use a finished run: embed, predict, search and export."""

from argparse import Namespace
from contextlib import suppress
from os.path import commonpath
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

from torchml import io, plot
from torchml.datasets.images.decoding import read_image
from torchml.devices.selection import resolve_device
from torchml.nn import MetricHead
from torchml.pipelines.config import read_settings
from torchml.pipelines.outputs import find_unused_path, write_csv, write_figure
from torchml.search import Gallery, format_error_rates
from torchml.storage.files import write_atomically

# More items would scroll off the screen. The CSV has them all.
_MAX_PRINTED_COUNT = 10
# The `DataConfig` fields that are passed to `io.open_gallery`.
_GALLERY_KEYS = "label", "class_level", "cache"
# The image side length, in pixels, of each built-in dataset.
_DATASET_IMAGE_SIZES = {"digits": 8, "fashion_mnist": 28}


class FinishedRun:
    """A run's model, with a method for each command.

    Args:
        arguments: The parsed command line. Its `run` is a run directory, or a model file in one.

    Attributes:
        image_errors: The error message of each unreadable image that a command skipped.
    """

    def __init__(self, arguments: Namespace) -> None:
        self.arguments, self.image_errors = arguments, list[str]()
        self.model = io.load(path := Path(arguments.run))
        self.directory = path if path.is_dir() else path.parent
        self.settings = read_settings(self.directory, "data")
        if isinstance(self.model, Gallery):
            raise ValueError(f"{path} holds a gallery, not a model. Pass the run directory")
        if isinstance(self.model, nn.Module):
            self.model.to(resolve_device(getattr(arguments, "device", "cpu")))
        elif getattr(arguments, "device", None):
            raise ValueError("device would do nothing for a table's model. Leave it out")

    def embed(self) -> None:
        """Write each sample's embedding, with its file name or row number."""
        output_path = self._choose_output_path("embeddings", ".csv", ".npz")
        ids, embeddings, _, image_root = self._embed_data()
        id_column = "file" if image_root else "row"
        if output_path.suffix.lower() == ".npz":
            arrays: Any = {"embeddings": embeddings, f"{id_column}s": ids}
            with write_atomically(output_path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **arrays)
        else:
            frame = pd.DataFrame(embeddings, pd.Index(ids, name=id_column))
            write_csv(frame.add_prefix("e").reset_index(), output_path)
        print(f"Saved {len(ids):,} embeddings of dimension {embeddings.shape[1]} in {output_path}")

    def predict(self) -> None:
        """Write each sample's predicted class or "unknown", or its predicted targets."""
        rate, targets = self.arguments.false_accept, getattr(self.model, "targets", None)
        if rate is not None and not 0 < rate <= 1:
            raise ValueError(f"--false_accept must be above 0 and at most 1, got {rate}")
        if rate and targets:
            raise ValueError("--false_accept would do nothing, as this run has no unknown class")
        output_path, gallery = self._choose_output_path("labels", ".csv"), self._load_gallery()
        ids, embeddings, _, image_root = self._embed_data()
        if targets:
            from torchml.estimators.comparison import predict_targets  # Loads scikit-learn.

            searched = gallery.embeddings, targets.unpacked(gallery.labels), targets.continuous
            table = predict_targets(embeddings, *searched)
        else:
            labels, is_known, confidence = gallery.identify(embeddings, rate or "auto")
            table = pd.DataFrame({"label": np.where(is_known, labels.astype(object), "unknown")})
            table = table.assign(confidence=confidence.round(4), known=is_known, best_guess=labels)
        table.insert(0, "file" if image_root else "row", ids, allow_duplicates=True)
        write_csv(table, output_path)
        print(table.head(_MAX_PRINTED_COUNT).to_string(index=False))
        print(f"Saved {len(table):,} {'predictions' if targets else 'labels'} in {output_path}")
        if not targets and rate != 1:
            print(format_error_rates(gallery.measure_error_rates(rate or "auto")))
            if count := (~is_known).sum():
                print(f"{count:,} are unknown. If no other class can occur, pass --false_accept 1")

    def search(self) -> None:
        """Print, write and plot each query's nearest neighbors in the gallery."""
        output_path, gallery = self._choose_output_path("neighbors", ".csv"), self._load_gallery()
        queries, embeddings, _, image_root = self._embed_data()
        neighbors = gallery.search(embeddings, self.arguments.k, self.arguments.rerank)
        k, id_column = neighbors.ids.shape[1], "file" if image_root else "row"
        ranks = np.tile(np.arange(k) + 1, len(queries))
        table = pd.DataFrame({"query": queries.repeat(k), "rank": ranks})
        table[id_column] = neighbors.ids.ravel()
        table["label"] = "" if neighbors.labels is None else neighbors.labels.ravel()
        table["distance"] = neighbors.distances.ravel()
        write_csv(table, output_path)
        preview = table.head(_MAX_PRINTED_COUNT * k).set_index(["query", "rank"])
        if image_root and all(Path(str(file)).is_absolute() for file in preview.file):
            with suppress(ValueError):  # The files may be on several drives.
                directory = commonpath([Path(file).parent for file in preview.file])
                preview["file"] = [Path(file).relative_to(directory) for file in preview.file]
                print(f"The gallery's files are in {directory}")
        print(preview.to_string(float_format="{:.4g}".format))
        if len(queries) > _MAX_PRINTED_COUNT:
            print(f"… and {len(queries) - _MAX_PRINTED_COUNT:,} more queries")
        if image_root:
            paths = [image_root / name for name in queries]
            figure = plot.found_images(paths, neighbors, self._load_thumbnail)
        else:
            figure = plot.found_rows(queries.tolist(), neighbors)
        write_figure(figure, figure_path := find_unused_path(output_path.with_suffix(".png")))
        print(f"Saved the neighbors in {output_path}, and plotted them in {figure_path}")

    def export(self) -> None:
        """Export the model, and print the type, shape and preprocessing of its input."""
        model, example, steps = self.model, None, []
        suffixes = [f".{self.arguments.format}"] if self.arguments.format else [".onnx", ".pt2"]
        path = self._validate_output_path(self.directory / f"model{suffixes[0]}", *suffixes)
        if isinstance(model, MetricHead):
            example = next(model.parameters()).new_zeros(1, model.layer.in_features)
            steps = ["Pass the features unchanged"]
        elif isinstance(model, nn.Sequential) and self.settings:
            size = _DATASET_IMAGE_SIZES[self.settings["name"]]
            example, steps = torch.zeros(1, 1, size, size), ["Scale the gray levels to [0, 1]"]
        description = io.export(model, path, example)
        for batch in description["input"], description["output"]:
            shape = ", ".join(map(str, batch["shape"]))
            print(f"{batch['name']}: {batch['dtype']} of shape ({shape})")
        print("To prepare an input:", *(steps or description["preprocessing"]["steps"]), sep="\n  ")
        print(f"Saved the model in {path}, and its description in {path}.json")

    def _choose_output_path(self, content_name: str, *suffixes: str) -> Path:
        default = Path(f"{Path(self.arguments.data).resolve().stem}-{content_name}.csv")
        return self._validate_output_path(default, *suffixes)

    def _validate_output_path(self, default: Path, *suffixes: str) -> Path:
        """Return the new file that --out names, or else an unused path like `default`."""
        path = Path(self.arguments.out or find_unused_path(default))
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"--out must end in {' or '.join(suffixes)}, got {path}")
        # An export also writes the last two.
        for existing in filter(Path.exists, [path, Path(f"{path}.json"), Path(f"{path}.data")]):
            raise FileExistsError(f"{existing} exists already, so name a new file with --out")
        return path

    def _embed_data(self) -> io.Embedded:
        path, decimal = Path(self.arguments.data), self.arguments.decimal
        if decimal != "auto" and (path.is_dir() or path.suffix.lower() == ".npz"):
            raise ValueError(f"data.decimal would do nothing for {path}, which is not a text table")
        record_error = self.image_errors.append
        return io.embed_file(self.model, path, decimal=decimal, on_unreadable=record_error)

    def _load_gallery(self) -> Gallery:
        """Load the run's gallery, or build one from --data.gallery as the run read its data."""
        arguments, path = self.arguments, self.arguments.gallery
        overrides = {key: vars(arguments)[key] for key in _GALLERY_KEYS if vars(arguments).get(key)}
        if isinstance(self.model, nn.Sequential):
            raise ValueError("this network takes tensors. Use torchml.Gallery in Python")
        if overrides and not path:
            raise ValueError(f"data.{min(overrides)} would do nothing without data.gallery")
        if not path and not (self.directory / io.MODEL_FILE).exists():
            raise ValueError(f"{arguments.run} is in no run directory, so pass --data.gallery")
        if arguments.label and getattr(self.model, "targets", None):
            raise ValueError("data.label would do nothing, as the gallery needs the run's targets")
        options = {key: self.settings[key] for key in _GALLERY_KEYS if key in self.settings}
        options |= overrides | {"decimal": arguments.decimal}
        return io.open_gallery(self.model, path or self.directory, **options)

    def _load_thumbnail(self, path: Any) -> Image.Image:
        try:
            return read_image(Path(str(path)), self.model.preprocess.white, 256)
        except OSError:  # The file may have been moved since the gallery was saved.
            return Image.new("RGB", (1, 1), "lightgray")
