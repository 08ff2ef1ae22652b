"""The settings of a run. This module does not import torch, so that parsing them is fast."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import yaml
from jsonargparse.typing import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

CONFIG_FILE = "config.yaml"
# The first line of a run's recorded config starts with this.
# A hash of the data and the settings follows it.
HASH_PREFIX = "# A torchml run whose data and settings have the hash "
TableName = Literal["wine", "vehicle", "iris"]


@dataclass
class DataConfig:
    """The input data and its split.

    Args:
        path: A table, an .npz of features, an image directory, or a table of image paths.
        pairs: Instead of labels, a CSV of queries and their matches, as paths or row indices.
        test: A test set of the same kind as path. It is scored and never trained on.
        gallery: The items to search, such as a catalog. By default they are the training data.
        group: Marks the samples that stay on one side of a split. For a table it is a column. For
            an image directory it is the word folder, or a regular expression for the path.
        class_level: The depth of the class directories, or last for the innermost ones.
        label: A table's label column, or several, as in [genre,mood]. By default it is found by
            its name.
        ignore: Columns to exclude, such as [year,notes].
        keep: Columns to use although they look like identifiers or free text. With the label
            column among them, its numbers are classes although they look continuous.
        decimal: A table's decimal mark.
        holdout: The fraction of the images or pair queries to score, if there is no test set.
        holdout_by: Hold out images of every class, or whole classes.
        holdout_classes: The classes to hold out, instead of a random fraction.
        cache: The directory of the feature cache, or null to disable it.
        name: Without a path, the dataset to train a small CNN on. Digits needs no download.
        root: The directory that a named dataset is read from and downloaded to.
    """

    path: str | None = None
    pairs: str | None = None
    test: str | None = None
    gallery: str | None = None
    group: str | None = None
    class_level: Literal["auto", "last"] | PositiveInt = "auto"
    label: list[str] | str | None = None
    ignore: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)
    decimal: Literal["auto", ".", ","] = "auto"
    holdout: NonNegativeFloat = NonNegativeFloat(0.2)
    holdout_by: Literal["images", "classes"] = "images"
    holdout_classes: list[str] = field(default_factory=list)
    cache: str | None = "~/.cache/torchml"
    name: Literal["digits", "fashion_mnist"] = "digits"
    root: str = "data"


@dataclass
class ModelConfig:
    """The network.

    Args:
        backbone: For images, a timm model name, or one such as torchvision/resnet50.
        weights: A file with the backbone's weights, instead of the download.
        image_size: Resize whole images to this square or [height,width], without cropping.
        features: Use the features of all the backbone's stages, or only of the last.
        unfreeze: How many of the backbone's four stages to fine-tune, counted from the last.
        width: The embedding dimension of the small CNN.
        rank: The embedding dimension. By default it is that of the last stage's features.
    """

    backbone: str = "resnet18.a1_in1k"
    weights: str | None = None
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    features: Literal["all", "last"] = "all"
    unfreeze: Literal[0, 1, 2, 3, 4] = 0
    rank: PositiveInt | None = None
    width: PositiveInt = PositiveInt(64)


@dataclass
class LossConfig:
    """The training loss.

    Args:
        name: LMNNLoss or RGMLLoss.
        options: Keyword arguments of that loss, such as --loss.options.likelihood tyler.
    """

    name: Literal["lmnn", "rgml"] = "lmnn"
    options: dict[str, bool | int | float | str] = field(default_factory=dict)


@dataclass
class TrainConfig:
    """The training loop.

    Args:
        epochs: Passes over the training images. The default is 20 from scratch, and 5 to fine-tune.
        lr: The initial learning rate. The default is 0.001 from scratch, and 0.0001 to fine-tune.
        weight_decay: The weight decay of the Euclidean parameters.
        batch_size: Images per batch, over all the processes.
        rows_per_class: Images per class in a batch, or more if there are few classes.
        mixed_precision: The precision of the network. By default, fine-tuning uses bfloat16 where
            the device supports it natively, and training from scratch uses float32.
        seed: Determines the split, the initial weights and the batches.
    """

    epochs: PositiveInt | None = None
    lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = NonNegativeFloat(1e-2)
    batch_size: PositiveInt = PositiveInt(128)
    rows_per_class: PositiveInt = PositiveInt(4)
    mixed_precision: Literal["bf16", "fp16", "no"] | None = None
    seed: NonNegativeInt = NonNegativeInt(0)


@dataclass
class Table1Config:
    """Table 1 of Collas et al. (2022): 5-NN error under label noise.

    Args:
        tables: Vehicle is read from vehicle.csv in data.root, or else downloaded from OpenML.
        repeats: How many half-and-half splits to average over.
        plot: Where to save the figure. An existing file is never replaced.
    """

    tables: list[TableName] = field(default_factory=lambda: ["wine", "vehicle", "iris"])
    repeats: PositiveInt = PositiveInt(200)
    plot: str = "table1.png"


@dataclass
class SubspaceConfig:
    """The shared-subspace experiment: 3-NN accuracy by 2-fold cross-validation.

    Args:
        data: iris, or the name of a directory in data.root with a subdirectory per class.
        classes: Use only this many of the classes.
        features: The features of each image.
        pca: Reduce the features to this many principal components.
        repeats: How many times to cross-validate.
        one_vs_all: Also run the baselines that hold a full metric for each class.
        views: Where to save the MDS view of each task. An existing file is never replaced.
        weights: The same for the heat map of tasks against dimensions.
    """

    data: str = "iris"
    classes: PositiveInt | None = None
    features: Literal["pixels", "resnet18"] = "pixels"
    pca: PositiveInt | None = None
    repeats: PositiveInt = PositiveInt(20)
    one_vs_all: bool = True
    views: str = "task_views.png"
    weights: str = "task_weights.png"


@dataclass
class RunConfig:
    """Learn a metric from a table, features or images, score it and save it.

    Args:
        job: Train, or reproduce a published experiment.
        out: The run directory. The default is a new one under runs/.
        device: Where a network runs, such as cpu, cuda:1 or mps. The default is the accelerator.
    """

    job: Literal["train", "table1", "subspace"] = "train"
    out: str | None = None
    device: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    table1: Table1Config = field(default_factory=Table1Config)
    subspace: SubspaceConfig = field(default_factory=SubspaceConfig)


def flatten_settings(sections: dict[str, Any]) -> dict[str, Any]:
    """Turn {"data": {"path": ...}} into {"data.path": ...}. Deeper levels stay nested."""
    settings: dict[str, Any] = {}
    for name, section in sections.items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    return settings


def is_run_directory(path: Path) -> bool:
    """Whether `path` holds the config.yaml of a run, finished or not."""
    config_path = path / CONFIG_FILE
    return config_path.is_file() and config_path.read_bytes().startswith(HASH_PREFIX.encode())


def read_settings(path: Path, section: str) -> dict[str, Any]:
    """Return a section of a run's config.yaml, or {} if `path` is not a run directory."""
    is_run = is_run_directory(path)
    return yaml.safe_load((path / CONFIG_FILE).read_text())[section] if is_run else {}
