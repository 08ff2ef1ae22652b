"""The pipeline for labeled images: frozen features, a head, optional fine-tuning and a gallery."""

from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import normalize

from torchml import datasets, plot, training
from torchml.datasets import ImageFolder, ImageSplit
from torchml.datasets.splits import has_positive_and_negative_pairs
from torchml.evaluation import embed
from torchml.head import fit_head
from torchml.io.run_migrations import split_images_v1
from torchml.pipelines.config import DataConfig, RunConfig, read_settings
from torchml.pipelines.network_run import PLACEHOLDER_PREPROCESSING, NetworkRun
from torchml.pipelines.outputs import write_csv, write_figure
from torchml.pipelines.run import ReportFunction, RunResult
from torchml.pipelines.scoring import report_label_issues, report_open_set_rates
from torchml.training.images.extraction import compute_backbone_fingerprint, compute_file_digest

# The `DataConfig` fields that are passed to `read_images`.
_READER_KEYS = "test", "gallery", "group", "class_level", "label", "ignore"
_FINE_TUNING_DEFAULTS = {"epochs": 5, "lr": 1e-4}


def run_image_pipeline(config: RunConfig, report: ReportFunction = print) -> RunResult:
    """Fit an `ImageModel` on labeled images, score it, and save it with a calibrated gallery.

    It also estimates the label noise, and lists the label issues. It seeds torch's global
    generator, and under `torchrun` every process must call it.

    Args:
        config: Its `data.path` is an image directory, or a table of image paths and labels. If
            `out` holds a stopped run of the same settings, that run is resumed.
        report: Receives each line of progress and results.

    Returns:
        The run directory, the `ImageModel` and the scores.
    """
    recorded_model = read_settings(Path(config.out), "model") if config.out else {}
    if recorded_model and "features" not in recorded_model:  # Format 1 had only the last stage.
        config = replace(config, model=replace(config.model, features="last"))
    defaults = _FINE_TUNING_DEFAULTS if config.model.unfreeze else {}
    run = NetworkRun(config, "images", report, **defaults)
    all_images, split, identity = _read_and_split_images(run)
    backbone, images, head_options = run.create_backbone(split.images)
    split, labels = replace(split, images=images), images.names

    def fit(features: Tensor, labels: np.ndarray) -> Any:
        return fit_head(features.to(run.device), labels, **head_options)

    identity = compute_backbone_fingerprint(backbone, images), *identity
    with run.open_directory(sha256(ascii(identity).encode()).hexdigest()):
        features = training.extract_features(backbone, images, config.data.cache)
        fit_mask, history, scores = split.with_catalogue(split.train), [], dict[str, Any]()
        model = training.ImageModel(backbone, fit(features[fit_mask], labels[fit_mask]))
        cosine = normalize(features[:, -backbone.last_width :])
        stages = {"cosine": cosine, "head": embed(model.head, features)[0]}
        if config.model.unfreeze:
            tuning, split = _fine_tune_model(run, model, split, features)
            history, scores = tuning.history, {"validation": tuning.scores} if tuning.scores else {}
            if tuning.kept != "frozen":
                features = training.extract_features(backbone, images)
            stages["fine_tuned"] = embed(model.head, features)[0]
        if not run.is_main:
            return RunResult(run.path, model, {})
        files = pd.Series(images.files, split.places, name="file")
        write_csv(files[split.queries].to_frame(), run.staging_path / "held_out.csv")
        # Catalog images differ so much from the others that their labels would all look wrong.
        mask = split.train | split.validation | split.queries
        audited = cosine[mask].numpy(), labels[mask], files[mask], split.conflicts
        if len(issues := report_label_issues(run, *audited)):
            figure = plot.doubtful_images(issues, all_images.picture)
            write_figure(figure, run.staging_path / "doubtful_labels.png")
        seed = config.train.seed
        gallery, distance = training.image_gallery(model, split, features, fit, seed=seed)
        report(f"The gallery holds {len(gallery):,} images")
        if distance is not None:
            report(f"A distance of {distance:.3f} gives 1% false matches between unseen classes")
        scores |= {"match_threshold": distance, "open_set": report_open_set_rates(gallery, report)}
        retrieval = split.queries, split.searched, split.groups
        scores = run.score_stages(stages, labels, retrieval, images.picture, history) | scores
        return run.commit(model, scores, gallery)


def _read_and_split_images(run: NetworkRun) -> tuple[ImageFolder, ImageSplit, tuple[Any, ...]]:
    """Read and split the run's data, as the format version that started it does.

    Returns:
        All images including duplicates, their split, and values that change with any image or
        annotation. Stopped runs store the hash of those values.
    """
    data, path, report = run.config.data, run.config.data.path or "", run.report
    holdout: Any = {"share": data.holdout, "whole_classes": _holds_out_classes(data)}
    holdout |= {"classes": data.holdout_classes, "seed": run.config.train.seed}
    if run.start_version == 1:
        images = ImageFolder.scan(path, PLACEHOLDER_PREPROCESSING, classes=[], class_level=1)
        digests = [compute_file_digest(images.root / name) for name in images.files]
        _report_split(split := split_images_v1(images, digests, *holdout.values()), report)
        return images, split, (images.files, digests)
    options = {key: getattr(data, key) for key in _READER_KEYS}
    dataset = datasets.read_images(path, PLACEHOLDER_PREPROCESSING, **options, report=report)
    has_test_set = np.isin(dataset.splits, ["test", "val"])[dataset.is_query].any()
    for key in "holdout", "holdout_by", "holdout_classes":
        if has_test_set and getattr(data, key) != getattr(DataConfig(), key):
            raise ValueError(f"data.{key} would do nothing, as {path} has a test or validation set")
    split, images = datasets.split_images(dataset, **holdout, report=report), dataset.images
    _report_split(split, report, has_groups=dataset.groups is not None)
    identity = [images.files, [compute_file_digest(images.root / name) for name in images.files]]
    # A table's labels, splits and groups can change while its image paths stay the same.
    if not all(Path(source).is_dir() for source in (path, data.test, data.gallery) if source):
        roles = dataset.splits, dataset.is_query, dataset.is_gallery, dataset.groups
        identity += [np.asarray(column).tolist() for column in (images.names, *roles)]
    return images, split, tuple(identity)


def _report_split(split: ImageSplit, report: ReportFunction, has_groups: bool = False) -> None:
    def describe_images(mask: np.ndarray) -> str:
        return f"{mask.sum():,} images of {len(np.unique(split.images.labels[mask])):,} classes"

    train, queries, searched = split.train, split.queries, split.searched
    report(f"Training on {describe_images(train)}, and holding out {describe_images(queries)}")
    if catalog_count := (split.with_catalogue(train) & ~train).sum():
        report(f"The gallery's {catalog_count:,} images of the training classes are trained on too")
    if not queries.any():
        return
    gallery = "the training images" if (searched == train).all() else describe_images(searched)
    gallery = "each other" if (searched == queries).all() else gallery
    report(f"The held-out images are scored by searching {gallery}")
    if split.splits_bursts:
        report("Most classes are one group of near-duplicates, so these scores are optimistic")
    elif split.groups is not None:
        sizes = np.unique(split.groups, return_counts=True)[1]
        groups = f"{(sizes > 1).sum():,} groups{'' if has_groups else ' of near-duplicates'}"
        count = sizes[sizes > 1].sum()
        report(f"{count:,} images stay together in {groups}. A match within one does not count")
    if split.validation.any():
        report(f"The {split.validation.sum():,} validation images are not scored")


def _fine_tune_model(run: NetworkRun, model: Any, split: ImageSplit, features: Tensor) -> Any:
    """Return the `FineTuning`, and `split` with the validation images as training images."""
    config, labels = run.config, split.images.names
    train, validation = split.train, split.validation
    # Format 1 had no validation images.
    if run.start_version > 1 and not has_positive_and_negative_pairs(labels[validation]):
        options: Any = {"seed": config.train.seed, "whole_classes": _holds_out_classes(config.data)}
        groups = None if split.groups is None else split.groups[train]
        validation = np.zeros_like(train)
        validation[train] = datasets.validation_rows(labels[train], groups, **options)
    mask = split.with_catalogue(train & ~validation) | validation
    images = split.images.subset(np.flatnonzero(mask))
    options = run.prepare_training(images.labels[~validation[mask]], model.head.layer.out_features)
    options |= run.sampler_options | {"exact": config.train.mixed_precision == "no"}
    options |= {"validation": validation[mask], "features": features[mask]}
    options["groups"] = None if split.groups is None else split.groups[mask]
    tuning = training.fine_tune(model, images, config.model.unfreeze, **options)
    if cells := [f"{k} {v:.1%}{' (kept)' * (k == tuning.kept)}" for k, v in tuning.scores.items()]:
        run.report(f"MAP@R on {validation.sum():,} validation images: {', '.join(cells)}")
    train = train | validation
    return tuning, replace(split, train=train, validation=split.validation & ~train)


def _holds_out_classes(data: DataConfig) -> bool:
    return data.holdout_by == "classes" or bool(data.holdout_classes)
