"""Embed a user's files with a run's model, and open or build that model's gallery."""

from collections.abc import Callable
from os import PathLike
from os.path import abspath
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import nn

from torchml import datasets, estimators, training
from torchml.datasets.images.layout import ClassLevel
from torchml.datasets.images.scanning import is_image
from torchml.datasets.images.table import read_image_table
from torchml.datasets.tables.cells import DecimalMark
from torchml.datasets.tables.columns import ReportFunction, format_list
from torchml.datasets.tables.formats import is_partitioned_parquet
from torchml.datasets.tables.labels import read_labeled_table, read_table
from torchml.evaluation import embed
from torchml.io.saving import GALLERY_FILE, MODEL_FILE, load
from torchml.nn import MetricHead
from torchml.search import Gallery


class Embedded(NamedTuple):
    """The embedded samples of a file or directory.

    Attributes:
        ids: Each image's path relative to `root`, or each row's number as a spreadsheet shows it.
        embeddings: Shape (n_samples, embedding_dim).
        labels: Shape (n_samples,), or None unless `labelled` was True.
        root: The images' directory, or None for a table.
    """

    ids: np.ndarray
    embeddings: np.ndarray
    labels: Any
    root: Path | None


def embed_file(
    model: Any,
    path: str | PathLike[str],
    *,
    labelled: bool = False,
    label: str | None = None,
    class_level: ClassLevel = "auto",
    decimal: DecimalMark | Literal["auto"] = "auto",
    cache: str | PathLike[str] | None = None,
    report: ReportFunction = print,
    on_unreadable: Callable[[str], object] | None = None,
) -> Embedded:
    """Read a file or directory, and embed its samples.

    Args:
        model: An `ImageModel`, a `TableModel`, or the `MetricHead` of a run on pairs of features.
        path: For an `ImageModel`, an image, a directory or a table of image paths. For a
            `TableModel`, a table or an .npz. For a `MetricHead`, an .npz.
        labelled: Also read the labels.
        label: A table's label column. By default it is found by its name.
        class_level: The depth of the class directories, as for `read_images`.
        decimal: A table's decimal mark.
        cache: The directory of the feature cache, as for `extract_features`.
        report: Receives a message for each skipped file, imputed value or unknown category.
        on_unreadable: Receives the error message of each unreadable image, which is then skipped.
            Without it, or if no image is readable, an `OSError` is raised.

    Returns:
        The ids, embeddings and labels of the samples.
    """
    if not (path := Path(path)).exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not isinstance(model, nn.Module):
        return _embed_table(model, path, labelled, label, decimal, report)
    if isinstance(model, MetricHead):
        if labelled:
            raise ValueError("this head was fitted on pairs, and searches only its run's gallery")
        embeddings = embed(model, read_features(path))[0].numpy()
        return Embedded(np.arange(len(embeddings)), embeddings, None, None)
    if not isinstance(model, training.ImageModel):
        raise ValueError("this network takes tensors. Use torchml.load and torchml.embed in Python")
    if labelled:
        options: Any = {"label": label, "class_level": class_level, "report": report}
        images = datasets.read_gallery(path, model.preprocess, **options)
    else:
        images = _read_unlabeled_images(path, model.preprocess, report)
    images, errors = images.drop_unreadable()
    for message in errors.values():
        if on_unreadable is None or not len(images):
            raise OSError("\n".join(errors.values()))
        on_unreadable(message)
    features = training.extract_features(model.backbone, images, cache, exact=True)
    embeddings, labels = embed(model.head, features)[0].numpy(), images.names if labelled else None
    return Embedded(np.array(images.files), embeddings, labels, images.root)


def open_gallery(model: Any, path: str | PathLike[str], **options: Any) -> Gallery:
    """Load a saved gallery of `model`, or build one from labeled data.

    Args:
        model: As for `embed_file`.
        path: A run directory, a gallery's .safetensors file, or data that `embed_file` takes.
        options: Keyword arguments of `embed_file`.

    Returns:
        The gallery. If it is built from images, its ids are their absolute paths.

    Raises:
        ValueError: If another model computed the saved gallery's embeddings.
    """
    if Path(path, MODEL_FILE).exists():
        if not (path := Path(path, GALLERY_FILE)).exists():  # Format 1 wrote none.
            advice = "Name the labeled items to search with `gallery`, such as its training data"
            raise FileNotFoundError(f"{path.parent} has no {GALLERY_FILE}. {advice}")
    elif Path(path).suffix != ".safetensors":
        names, embeddings, labels, root = embed_file(model, path, labelled=True, **options)
        ids = names if root is None else [abspath(root / name) for name in names]
        return Gallery(embeddings, labels, ids, model=model)
    if not isinstance(gallery := load(path), Gallery):
        raise ValueError(f"{path} holds a model, not a gallery")
    gallery.require_model(model)
    return gallery


def read_features(path: Path) -> np.ndarray:
    """Return the features in an .npz, of shape (n_samples, n_features), ignoring any labels."""
    if path.suffix.lower() != ".npz":
        raise ValueError(f"{path} must be an .npz of features")
    return read_table(path, print).frame.drop(columns="label", errors="ignore").to_numpy()


def _read_unlabeled_images(path: Path, preprocessing: Any, report: ReportFunction) -> Any:
    if path.is_dir():
        images = datasets.ImageFolder.scan(path, preprocessing, labelled=False)
        if images.skipped:
            report(f"Skipped files that are not images: {format_list(images.skipped)}")
        return images
    if is_image(path):
        files = [path.name]
    elif path.suffix.lower() == ".npz":
        raise ValueError(f"this model takes images, but {path} holds arrays")
    else:
        files = read_image_table(path, None, None, (), report, role="queries").path.tolist()
    return datasets.ImageFolder.from_files(path.parent, files, [""] * len(files), [], preprocessing)


def _embed_table(
    model: Any, path: Path, labeled: bool, label: str | None, decimal: Any, report: ReportFunction
) -> Embedded:
    if (path.is_dir() and not is_partitioned_parquet(path)) or is_image(path):
        raise ValueError(f"this model takes a table, but {path} is an image or a directory")
    if not isinstance(model, estimators.TableModel):
        raise ValueError("this estimator is not from a run. Use torchml.load and its transform")
    columns = model.columns
    options: Any = {"default_decimal": columns.decimal, "text": list(columns.categories)}
    if labeled and model.targets:
        table, labels = model.targets.read(path, report, decimal, **options)
    elif labeled:
        label = None if path.suffix.lower() == ".npz" else label
        table, labels = read_labeled_table(path, label, report, decimal, **options)
    else:
        table, labels = read_table(path, report, decimal, **options), None
    # An .npz has no decimal mark and no column names, so its columns are matched by position.
    features = table.frame if table.decimal else table.frame.filter(regex=r"^\d+$").to_numpy()
    labels = None if labels is None else labels.to_numpy()
    return Embedded(table.frame.index.to_numpy(), model.transform(features, report), labels, None)
