"""Reject the settings that a job would ignore."""

from dataclasses import asdict
from pathlib import Path

from torchml.pipelines.config import RunConfig, flatten_settings, is_run_directory

_COMMON_KEYS = ["out", "data.path", "model.rank", "train.seed"]
_SPLIT_KEYS = ["data.test", "data.gallery", "data.group"]
_BACKBONE_KEYS = ["model.backbone", "model.weights", "model.image_size", "model.features"]
_BACKBONE_KEYS += ["device", "data.cache"]


def validate_options(config: RunConfig, job: str) -> None:
    """Raise a `ValueError` if a setting that `job` does not read differs from its default.

    Args:
        job: "images", "pairs", "table", "small_cnn", "table1" or "subspace".
    """
    if job in ("images", "pairs", "table") and config.data.path is None:
        raise ValueError(f"a run on {job} needs data.path")
    if config.out and is_run_directory(Path(config.out)):
        return  # A stopped run must be resumed with the settings that it started with.
    description, used_keys = _list_used_keys(config, job)
    settings, defaults = flatten_settings(asdict(config)), flatten_settings(asdict(RunConfig()))
    if Path(config.data.root).name == defaults["data.root"]:
        del settings["data.root"]  # A recorded config has the default as an absolute path.
    changed = [key for key in settings if settings[key] != defaults[key]]
    if unused := ", ".join(k for k in changed if not {k, k.partition(".")[0]} & set(used_keys)):
        raise ValueError(f"{unused} would do nothing for {description}. Leave such keys out")


def _list_used_keys(config: RunConfig, job: str) -> tuple[str, list[str]]:
    """Return a description of the job, and the keys or whole sections that it reads."""
    data, path = config.data, Path(config.data.path or "")
    match job:
        case "table1":
            return "job table1", ["job", "table1", "data.root"]
        case "subspace" if config.subspace.data == "iris":
            names = "pca", "repeats", "one_vs_all", "views", "weights"
            return "job subspace on iris", ["job", *(f"subspace.{name}" for name in names)]
        case "subspace":
            keys = ["job", "data.cache"] if config.subspace.features == "resnet18" else ["job"]
            return f"job subspace on {config.subspace.features}", ["subspace", "data.root", *keys]
        case "small_cnn":
            keys = ["out", "device", "data.name", "model.rank", "model.width", "loss", "train"]
            return f"a small CNN on {data.name}", keys + ["data.root"] * (data.name != "digits")
        case "pairs":
            keys = [*_COMMON_KEYS, "data.pairs", "data.holdout"]
            if path.is_dir():
                return "a run on pairs of images", keys + _BACKBONE_KEYS
            return "a run on pairs of features, which has no images", keys
        case "table":
            keys = [*_COMMON_KEYS, *_SPLIT_KEYS, "data.label", "data.ignore", "data.keep"]
            is_npz = path.suffix.lower() == ".npz"
            return ("an .npz", keys) if is_npz else ("a table", [*keys, "data.decimal"])
    keys = [*_COMMON_KEYS, *_SPLIT_KEYS, *_BACKBONE_KEYS, "model.unfreeze"]
    if isinstance(data.label, list):
        raise ValueError(f"images take one label column, got data.label={data.label}")
    for source in filter(None, (data.path, data.test, data.gallery)):
        keys += ["data.class_level"] if Path(source).is_dir() else ["data.label", "data.ignore"]
    description = "an image directory" if path.is_dir() else "a table of images"
    if data.test:
        description += " with data.test"
    elif data.holdout_classes:
        description += " with data.holdout_classes"
        keys.append("data.holdout_classes")
    else:
        description += "" if data.holdout else " with data.holdout 0"
        # Fine-tuning splits its validation set by `holdout_by`, even if no image is held out.
        keys += ["data.holdout"] + ["data.holdout_by"] * bool(data.holdout or config.model.unfreeze)
    if config.model.unfreeze:
        return description, [*keys, "loss", "train"]
    return f"{description} that is not fine-tuned by --model.unfreeze", keys
