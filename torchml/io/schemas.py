"""The content of a file for each kind of model.

The keys are stored in files, so changing one takes a migration. The attribute that a `Field` names
can be renamed freely.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Field(NamedTuple):
    """One saved attribute of a fitted estimator.

    Attributes:
        attribute: Its name on the estimator.
        shape: The names of its axes, separated by spaces, or None if it is not an array. Axes with
            the same name have the same size.
        record_shapes: For a list of tuples, the name and shape of each tuple's members.
        optional: Only some fits set it.
        per_sample: It describes individual training samples, so a run saves it in its own file.
    """

    attribute: str
    shape: str | None = ""
    record_shapes: dict[str, str] | None = None
    optional: bool = False
    per_sample: bool = False


# Groups of fields that several estimators have, by their key in the file.
_METRIC = {
    "n_features": Field("n_features_in_"),
    "feature_names": Field("feature_names_in_", "features", optional=True),
    "output_config": Field("_sklearn_output_config", None, optional=True),
    "components": Field("components_", "outputs features"),
}
_ITERATIVE = _METRIC | {
    "objective": Field("objective_"),
    "n_iter": Field("n_iter_"),
    "converged": Field("converged_"),
}
_PAIRS = {
    "threshold": Field("threshold_", optional=True),
    "pair_labels": Field("pair_labels_", "two", optional=True),
}
_HOLDOUT_CHECK = {"learned_share": Field("learned_share_", optional=True)}
_MOMENTS = {"size": "", "mean": "features", "factor": "rank features", "sample": "samples features"}
# The running state of `partial_fit`.
_STREAM = {
    "stream_labels": Field("_stream_labels_", "stream_classes", optional=True, per_sample=True),
    "moments": Field("_moments_", "stream_classes", _MOMENTS, optional=True, per_sample=True),
}
_SCATTERS = {"classes": "batch", "base": "batch", "factor": "batch rank features"}
_TASK = {"rows": "samples embedding", "indices": "labeled", "classes": "labeled", "labels": "names"}
_REGULARIZED = _ITERATIVE | _HOLDOUT_CHECK | {"alpha": Field("alpha_")}
_MULTI_TASK = _REGULARIZED | {
    "tasks": Field("tasks_", "tasks"),
    "layout": Field("_layout_"),
    "classes": Field("classes_", "classes"),
    "galleries": Field("_galleries_", "tasks", _TASK, per_sample=True),
}

# The schema of each estimator, by class name.
ESTIMATORS = {
    "SCM": _METRIC | _STREAM,
    "GMML": _METRIC | _PAIRS | {"shrinkage": Field("shrinkage_")},
    "ITML": _ITERATIVE | _PAIRS | _HOLDOUT_CHECK | {"bounds": Field("bounds_", "two")},
    **dict.fromkeys(["LMNN", "NCA", "MLKR"], _REGULARIZED),
    "TripletLMNN": _ITERATIVE | {"alpha": Field("alpha_")},
    "LFDA": _METRIC | _HOLDOUT_CHECK | {"shrinkage": Field("shrinkage_")},
    "RGML": {
        **(_ITERATIVE | _STREAM | _PAIRS),
        "classes": Field("classes_", "classes"),
        "shrinkage": Field("shrinkage_"),
        "scatter_factor": Field("_scatter_factor_", "rank features"),
        "scatter_floor": Field("_shrinkage_diagonal_", "features"),
        "stretch": Field("_scaling_factor_", "scaled features", optional=True),
        "stream_stretches": Field("_stream_uses_scaling_", optional=True),
        # A small class's factor reveals the differences between its samples.
        "class_scatters": Field("_class_factors_", "batches", _SCATTERS, per_sample=True),
    },
    "RGMLClassifier": {
        **_METRIC,
        "classes": Field("classes_", "classes"),
        "noise_rate": Field("noise_rate_"),
        "label_confidence": Field("label_confidence_", "samples", per_sample=True),
        "suggested_classes": Field("_suggested_indices_", "samples", per_sample=True),
        "conclusive": Field("conclusive_"),
        "predictor": Field("_predictor_", None, per_sample=True),
    },
    "MultiTaskLMNN": _MULTI_TASK | {"task_components": Field("_task_components_", "tasks")},
    "SharedSubspaceLMNN": {
        **_MULTI_TASK,
        "rank": Field("rank_"),
        "task_weights": Field("task_weights_", "tasks outputs"),
        "component_norms": Field("_component_norms_", "outputs"),
    },
}
# The shape of each entry in the state dict of `RGMLClassifier`'s predictor.
PREDICTOR = {
    **dict.fromkeys(["scatter_share", "effective_width", "tails", "neighbors"], ""),
    **dict.fromkeys(["vote_offset", "absent_vote", "nearest_means", "most_voted"], ""),
    **dict.fromkeys(["centre", "outside_scales"], "features"),
    **dict.fromkeys(["background", "class_masses", "shape_masses"], "classes"),
    **dict.fromkeys(["row_classes", "row_weights"], "gallery"),
    "basis": "features coordinates",
    "scorer_weights": "scorers",
    "gallery": "gallery coordinates",
    "scatter_floor": "coordinates",
    "whitening": "coordinates coordinates",
    "means": "classes coordinates",
    "shape_directions": "coordinates shape",
    "shape_means": "classes shape",
    "shape_whitenings": "classes shape factors",
    "shape_log_dets": "classes couplings",
    "couplings": "couplings",
    "falloffs": "falloffs",
}

# The constructor arguments of each module, which it has as attributes of the same names.
LAYERS = {
    "Mahalanobis": ("in_features", "unit_det"),
    "LowRankMahalanobis": ("in_features", "out_features"),
    "SubspaceMahalanobis": ("in_features", "rank"),
    "SharedSubspace": ("in_features", "out_features", "num_tasks"),
    "MultiTaskMahalanobis": ("in_features", "num_tasks"),
    "MetricHead": ("layer",),
}
NETWORKS = {
    "SmallCNN": ("out_features", "in_channels"),
    "Backbone": ("name", "image_size", "features", "legacy_stages"),
    "ImageModel": ("backbone", "head"),
}
# The keys of a saved `Preprocessing`, `Gallery`, `Columns` and `Targets` follow.
_TIMM_DATA_CONFIG = "input_size", "interpolation", "mean", "std", "crop_pct", "crop_mode"
PREPROCESSING = *_TIMM_DATA_CONFIG, "white", "apply_icc"
_GALLERY_ITEMS = "embeddings", "labels", "ids", "next_id", "classes"
GALLERY = *_GALLERY_ITEMS, "model", "calibration", "examples", "index"
COLUMNS = "medians", "categories", "decimal", "case_sensitive"
TARGETS = "names", "continuous"


def require_fields(
    description: str, keys: Iterable[str], required: Iterable[str], optional: Iterable[str] = ()
) -> None:
    """Raise a `ValueError` that names an unknown key in `keys`, or a missing `required` one."""
    keys, required = set(keys), set(required)
    if unknown := keys - required - set(optional):
        raise ValueError(f"{description} has the unknown field {min(unknown, key=str)!r}")
    if missing := required - keys:
        raise ValueError(f"{description} lacks the field {min(missing)!r}")
