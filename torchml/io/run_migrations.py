"""Resume a run that an older release started, with the network and the split that it had."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchml.datasets import ImageFolder, ImageSplit
from torchml.datasets.images.splitting import select_queries
from torchml.storage import archive
from torchml.training import Backbone

# The default input side length of DINOv2 in format 1, in pixels.
_V1_DINOV2_IMAGE_SIZE = 518


def read_start_version(config_path: Path, checkpoint_path: Path) -> int:
    """Return the format version that a stopped run was started in. 1 and 2 recorded none."""
    text = config_path.read_text() if config_path.exists() else ""
    if match := re.search(r"# It was started in format version (\d+)", text):
        return int(match[1])
    # Version 2 rewrote the config and checkpoint of a version 1 run, but added no validation.
    return 2 if "best" in archive.read(checkpoint_path)[1].get("states", {}) else 1


def create_legacy_backbone(version: int, name: str, weights: Any, size: Any, features: Any) -> Any:
    """Return the `Backbone` that its arguments gave in format `version`, which is 1 or 2."""
    is_v1_dinov2 = version == 1 and "dinov2" in name and not size
    size = _V1_DINOV2_IMAGE_SIZE if is_v1_dinov2 else size
    backbone = Backbone(name, weights, size, features, legacy_stages=True)
    crop_mode = "center" if is_v1_dinov2 else backbone.preprocess.crop_mode
    backbone.preprocess = replace(backbone.preprocess, crop_mode=crop_mode, apply_icc=False)
    return backbone


def split_images_v1(images: ImageFolder, digests: list[bytes], *options: Any) -> ImageSplit:
    """Reproduce the split of version 1. `options` are the last four of `select_queries`.

    That version removed only files with equal `digests`, so it may have held out a near-duplicate
    of a training image. Such an image is not scored.
    """
    is_identical = pd.DataFrame({"digest": digests, "label": images.labels}).duplicated()
    indices = np.flatnonzero(~is_identical)
    holdout, _ = select_queries(images.names[indices], None, False, *options)
    duplicate_groups = pd.Series(images.copy_groups()[indices])
    training_first = holdout.argsort(kind="stable")
    is_duplicate = duplicate_groups.iloc[training_first].duplicated().sort_index().to_numpy()
    keep_mask = ~(holdout & is_duplicate)
    indices, holdout = indices[keep_mask], holdout[keep_mask]
    empty = np.zeros_like(holdout)
    masks = ~holdout, empty, holdout, holdout, ~empty, empty
    return ImageSplit(images.subset(indices), *masks, None, None, indices)
