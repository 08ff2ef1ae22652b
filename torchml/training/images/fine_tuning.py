"""Fine-tune an image model, and select the best candidate on validation images."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn
from torch.utils.data import DataLoader

from torchml.checks.labels import is_unlabeled
from torchml.datasets import ImageFolder, balanced_loader, validation_rows
from torchml.evaluation import embed
from torchml.head import fit_head
from torchml.nn import LMNNLoss, LowRankMahalanobis, MetricHead
from torchml.training.accelerators import create_accelerator
from torchml.training.backbone import ImageModel
from torchml.training.best_state import BestState
from torchml.training.images.extraction import extract_features, should_use_bfloat16
from torchml.training.images.folding import fold_batch_norms, replace_submodule
from torchml.training.images.image_cache import cache_images
from torchml.training.loop import train
from torchml.training.validation import compute_validation_scores


class FineTuning(NamedTuple):
    """The result of `fine_tune`.

    Attributes:
        history: The per-epoch records that `train` returned.
        scores: Each candidate's validation MAP@R. Empty without validation images.
        kept: The selected candidate: "frozen", "best_epoch" or "refitted".
    """

    history: list[dict[str, float]]
    scores: dict[str, float]
    kept: str


def fine_tune(
    model: ImageModel,
    images: ImageFolder,
    stages: int = 1,
    loss: nn.Module | None = None,
    *,
    validation: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    features: Tensor | None = None,
    batch_size: int = 128,
    rows_per_class: int = 4,
    seed: int = 0,
    exact: bool = False,
    **options: Any,
) -> FineTuning:
    """Train the backbone's last stages and the head in place, as `torchml run` does.

    Each image is decoded once for all epochs, and is randomly cropped on the device. Validation
    MAP@R selects one of three candidates: the "frozen" model, the model of the "best_epoch", and
    the last epoch's backbone with its head "refitted" by `fit_head`.

    Args:
        model: A frozen backbone, and a head from `fit_head` on these images.
        images: The training and validation images. Those of the class -100 are ignored.
        stages: How many of the backbone's four stages to train, counted from the last.
        loss: Called as `loss(embeddings, labels)`. The default is `LMNNLoss()`.
        validation: A boolean mask of the validation images, shape (len(images),). The default is
            from `datasets.validation_rows`. If it is all False, the refitted model is selected.
        groups: Each image's group, such as its video, shape (len(images),). A group stays on one
            side of the default validation split. Matches within a group are not scored, unless
            every class is a single group.
        features: The frozen backbone's features of `images`, to avoid extracting them again.
        batch_size: Images per training batch.
        rows_per_class: Images per class in a batch.
        seed: Seeds the default validation split and the batch sampler.
        exact: Run the backbone in its own dtype, unless the accelerator sets mixed precision.
            Otherwise it runs in bfloat16 wherever `extract_features` does.
        options: Passed to `train`. Here the defaults are `epochs=5` and `lr=1e-4`.

    Returns:
        The training history, the candidates' scores, and the selected candidate's name.
    """
    accelerator = options.pop("accelerator", None) or create_accelerator()
    device = accelerator.device
    backbone, labels, layer = model.to(device).backbone, images.names, model.head.layer
    rank = layer.out_features if type(layer) is LowRankMahalanobis else None
    mask = validation_rows(labels, groups, seed=seed) if validation is None else validation
    if (mask := np.asarray(mask)).dtype != bool or mask.shape != labels.shape:
        raise ValueError(f"validation must be a boolean mask of the {len(labels)} images")
    is_labeled = ~is_unlabeled(labels)
    train_indices, val_indices = (np.flatnonzero(is_labeled & side) for side in (~mask, mask))
    has_validation = len(val_indices) > 0
    if groups is not None:
        groups = np.asarray(groups)[val_indices]
        # If every class is a single group, no query would have a positive outside its group.
        group_counts = pd.Series(groups).groupby(labels[val_indices]).nunique()
        groups = groups if group_counts.max() > 1 else None
    score = partial(compute_validation_scores, labels=labels[val_indices], groups=groups)
    fit = partial(fit_head, out_features=rank, feature_blocks=backbone.feature_blocks)

    def fit_and_score_head(features: Any) -> tuple[MetricHead, float]:
        head = fit(features[train_indices].to(device), labels[train_indices])
        return head, score(embed(head, features[val_indices])[0].to(device))["map_at_r"]

    def validate_epoch(loader: DataLoader[Any], model: nn.Module) -> dict[str, float]:
        # `train` ends by restoring the best state, so the last one is saved here. A callback would
        # miss it in a run that is resumed after its last epoch.
        states["refitted"].take_snapshot()
        return score(embed(model, loader)[0].to(device))

    images, scores, validator = replace(images, augment=False), {}, None
    if has_validation:
        features = extract_features(backbone, images, exact=exact) if features is None else features
        model.head, scores["frozen"] = fit_and_score_head(torch.as_tensor(features))
        # Without its own generator, a loader advances the global random state.
        loader = DataLoader(images.subset(val_indices), batch_size, generator=torch.Generator())
        validator = partial(validate_epoch, cache_images(loader, device))
    backbone.unfreeze(stages)
    states = {name: BestState(backbone) for name in ("frozen", "best_epoch", "refitted")}
    states["frozen"].take_snapshot()
    subset = replace(images.subset(train_indices), augment=True)
    loader = balanced_loader(subset, subset.labels, batch_size, rows_per_class, seed, device)
    fast_backbone = fold_batch_norms(backbone)
    is_precision_fixed = exact or accelerator.mixed_precision != "no"
    if not is_precision_fixed and should_use_bfloat16(next(backbone.parameters()), len(images)):
        vars(fast_backbone)["forward"] = partial(_forward_in_bfloat16, fast_backbone.forward)
    options = {"epochs": 5, "lr": 1e-4, "keep_best": has_validation} | options
    fast_model = replace_submodule(model, "backbone", fast_backbone)
    loss, loader = LMNNLoss() if loss is None else loss, cache_images(loader, device)
    history = train(fast_model, loss, loader, validator, accelerator=accelerator, **options)
    states["best_epoch"].take_snapshot()
    if has_validation:
        states["refitted"].restore()
    tuned_features, selected = extract_features(backbone, images, exact=exact), "refitted"
    if has_validation:
        epochs = history if options["keep_best"] else history[-1:]
        scores["best_epoch"] = max(epoch["map_at_r"] for epoch in epochs)
        # A head that was trained jointly may have overfitted the training classes.
        scores["refitted"] = fit_and_score_head(tuned_features)[1]
        (scores,) = broadcast_object_list([scores])
        states[selected := max(scores, key=scores.__getitem__)].restore()
    if selected != "best_epoch":
        features = features if selected == "frozen" else tuned_features
        model.head = fit(torch.as_tensor(features).to(device), labels)
    model.eval()
    return FineTuning(history, scores, selected)


def _forward_in_bfloat16(forward: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    # The weight cache of autocast cannot be used during CUDA graph capture.
    with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
        return forward(images).float()
