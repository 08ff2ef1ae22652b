"""What the pipelines with a network share: processes, the backbone, the loss and the scores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from jsonargparse import ArgumentError, ArgumentParser

from torchml import plot
from torchml.datasets import ImageFolder, Preprocessing
from torchml.io.run_migrations import create_legacy_backbone, read_start_version
from torchml.nn import LMNNLoss, RGMLLoss
from torchml.pipelines.config import CONFIG_FILE, LossConfig, RunConfig
from torchml.pipelines.outputs import write_figure
from torchml.pipelines.run import CHECKPOINT_FILE, Run
from torchml.pipelines.scoring import RetrievalSplit, report_retrieval_scores
from torchml.training import Backbone
from torchml.training.accelerators import create_accelerator

# Images are validated before the backbone, which supplies the real preprocessing, is downloaded.
PLACEHOLDER_PREPROCESSING = Preprocessing((3, 1, 1))
# The arguments of a loss that `loss.options` cannot set.
_RESERVED_LOSS_ARGUMENTS = "device", "dtype", "num_classes"


class NetworkRun(Run):
    """The state of a run on each of its processes. Only the main process writes and reports.

    Args:
        config, job, report: As in `Run`. The config's `train.seed` seeds torch's global generator.
        defaults: The defaults of `train.epochs` and `train.lr`, if the run trains.

    Attributes:
        sampler_options: The keyword arguments of `balanced_loader`.
    """

    def __init__(self, config: RunConfig, job: str, report: Any, **defaults: Any) -> None:
        super().__init__(config, job, report)
        train = replace(config.train, **{k: vars(config.train)[k] or defaults[k] for k in defaults})
        if train.batch_size < 2 * train.rows_per_class:
            raise ValueError("train.batch_size must be at least twice train.rows_per_class")
        self.config = replace(config, train=train)
        self.sampler_options = {k: vars(train)[k] for k in ("batch_size", "rows_per_class", "seed")}
        self.accelerator = create_accelerator(train.mixed_precision, config.device)
        self.device, self.is_main = self.accelerator.device, self.accelerator.is_main_process
        self.report = report if self.is_main else lambda line: None
        if config.out and (checkpoint := self.path / CHECKPOINT_FILE).exists():
            self.start_version = read_start_version(self.path / CONFIG_FILE, checkpoint)
        _create_loss(config.loss, 2, 2)  # Validates its options before the slow feature extraction.
        torch.manual_seed(train.seed)

    @contextmanager
    def open_directory(self, data_hash: str) -> Iterator[None]:
        """Open the run directory on the main process, and share its path with the others."""
        silence = warnings.catch_warnings(action="ignore")
        with super().open_directory(data_hash) if self.is_main else silence:
            (self.path,) = broadcast_object_list([self.path])
            yield
        self.accelerator.end_training()

    def create_backbone(self, images: ImageFolder) -> tuple[Backbone, ImageFolder, dict[str, Any]]:
        """Return the backbone, `images` with its preprocessing, and the options of `fit_head`."""
        model, version = self.config.model, self.start_version
        options = model.backbone, model.weights or True, model.image_size, model.features
        backbone = create_legacy_backbone(version, *options) if version < 3 else Backbone(*options)
        if (model.rank or 0) > backbone.width:
            raise ValueError(f"model.rank={model.rank} exceeds the {backbone.width} features")
        backbone.preprocess = replace(backbone.preprocess, white=images.preprocessing.white)
        rank = model.rank or (backbone.last_width if model.features == "all" else None)
        head_options = {"out_features": rank, "feature_blocks": backbone.feature_blocks}
        images = replace(images, preprocessing=backbone.preprocess)
        return backbone.to(self.device), images, head_options

    def prepare_training(self, labels: Any, embedding_dim: int) -> dict[str, Any]:
        """Return the loss and keyword arguments of `train`, which resumes from any checkpoint."""
        loss, path = _create_loss(self.config.loss, int(labels.max()) + 1, embedding_dim), self.path
        self.report(f"Training with {type(loss).__name__}. To resume: torchml run {path}")
        options = {key: getattr(self.config.train, key) for key in ("epochs", "lr", "weight_decay")}
        checkpoint = path / CHECKPOINT_FILE
        return options | {"loss": loss, "checkpoint": checkpoint, "accelerator": self.accelerator}

    def score_stages(
        self, stages: Any, labels: Any, split: RetrievalSplit, load_image: Any, history: list[Any]
    ) -> dict[str, Any]:
        """Report and plot the scores, and return their entries in scores.json.

        Args:
            stages: The embeddings of all images, by the name of the run's stage.
            labels: Shape (n_images,).
            split: If it has no queries, only `history` is plotted.
            load_image: Returns the image at an index.
            history: The result of `train`, or [].
        """
        scores = {}
        if split[0].any():
            on_device = {stage: embeddings.to(self.device) for stage, embeddings in stages.items()}
            scores = report_retrieval_scores(self, on_device, labels, split)
            first, *_, last = stages.items()
            figure = plot.nearest_images(dict([first, last]), labels, load_image, *split)
            write_figure(figure, self.staging_path / "neighbors.png")
        if scores or history:
            figure = plot.learning_curves({k: scores[k] for k in stages if k in scores}, history)
            write_figure(figure, self.staging_path / "curves.png")
        return scores | {"epochs": history}


def _create_loss(config: LossConfig, num_classes: int, embedding_dim: int) -> torch.nn.Module:
    """Create the loss that `config` names, with its options checked against their annotations."""
    loss_class = LMNNLoss if config.name == "lmnn" else RGMLLoss
    sizes = () if config.name == "lmnn" else (num_classes, embedding_dim)
    parameters = list(signature(loss_class).parameters.values())[len(sizes) :]
    types = {p.name: p.annotation for p in parameters if p.name not in _RESERVED_LOSS_ARGUMENTS}
    parser = ArgumentParser(exit_on_error=False)
    for name in config.options:
        if name not in types:
            raise ValueError(f"loss {config.name} has no option {name!r}. Use: {', '.join(types)}")
        parser.add_argument(f"--{name}", type=types[name])
    try:
        return loss_class(*sizes, **parser.parse_object(config.options).as_dict())
    except ArgumentError as error:
        raise ValueError(f"in loss.options: {error}") from None
