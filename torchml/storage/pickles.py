"""Migrations for pickles, which store each class's import path and each attribute's name."""

import sys
from collections.abc import Callable
from copy import copy
from importlib.machinery import ModuleSpec, PathFinder
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# A class's import path in a released version, and its import path now. A former path must not
# name another class today. When a class moves again, update the values as well. Only a class that
# an estimator, module, gallery, dataset or documented result holds needs an entry.
MOVED_CLASSES = {
    "torchml.datasets.tables.rows.Rows": "torchml.datasets.tables.reading.EncodedTable",
    "torchml.estimators.target_comparison.TargetComparison": (
        "torchml.estimators.comparison.TargetComparison"
    ),
    "torchml.datasets.images.reading.ImageData": "torchml.datasets.images.manifest.ImageData",
    "torchml.datasets.columns.Columns": "torchml.datasets.tables.columns.Columns",
    "torchml.datasets.image_folder.ImageFolder": "torchml.datasets.images.folder.ImageFolder",
    "torchml.datasets.preprocessing.Preprocessing": (
        "torchml.datasets.images.preprocessing.Preprocessing"
    ),
    "torchml.estimators.base._distance": "torchml.estimators.base.metric._compute_distance",
    "torchml.nn.head.MetricHead": "torchml.nn.layers.head.MetricHead",
    "torchml.nn.lmnn_loss.LMNNLoss": "torchml.nn.losses.lmnn.LMNNLoss",
    "torchml.nn.low_rank.LowRankMahalanobis": "torchml.nn.layers.low_rank.LowRankMahalanobis",
    "torchml.nn.mahalanobis.Mahalanobis": "torchml.nn.layers.mahalanobis.Mahalanobis",
    "torchml.nn.multi_task_loss.MultiTaskLoss": "torchml.nn.losses.multi_task.MultiTaskLoss",
    "torchml.nn.multi_task_mahalanobis.MultiTaskMahalanobis": (
        "torchml.nn.layers.multi_task_mahalanobis.MultiTaskMahalanobis"
    ),
    "torchml.nn.rgml_loss.RGMLLoss": "torchml.nn.losses.rgml.RGMLLoss",
    "torchml.nn.shared_subspace.SharedSubspace": "torchml.nn.layers.shared_subspace.SharedSubspace",
    "torchml.noise.class_shapes.ClassShapes": "torchml.label_noise.densities.ClassScatterModel",
    "torchml.noise.pooled.Pooled": "torchml.label_noise.densities.PooledModel",
    "torchml.noise.predictor.Predictor": "torchml.label_noise.predictor.ClassPredictor",
    "torchml.noise.scorers.Scorers": "torchml.label_noise.scorers.ScorerEnsemble",
    "torchml.noise.scorers.Space": "torchml.label_noise.densities.ScorerSpace",
    "torchml.noise.settings.Settings": "torchml.label_noise.densities.ScorerConfig",
    "torchml.search.quantized._RoundedRows": "torchml.search.quantized._QuantizedGallery",
    "torchml.stats.classes.WeightedClasses": "torchml.stats.samples.WeightedClasses",
    "torchml.training.fine_tuning.FineTuning": "torchml.training.images.fine_tuning.FineTuning",
    "torchml.training.small_cnn.SmallCNN": "torchml.training.backbone.small_cnn.SmallCNN",
    "torchml.training.stage_maps.Tap": "torchml.training.backbone.stages.StageOutput",
}


def migrate_attributes[T: type](**renamed: str) -> Callable[[T], T]:
    """Class decorator that renames instance attributes when an older pickle is loaded.

    The class's own `__setstate__`, if it has one, receives the new names. Only the keys of
    `__dict__` are renamed, so a module's parameters, buffers and submodules are not.

    Args:
        renamed: Maps each attribute's former name to its current name.

    Examples:
        >>> @migrate_attributes(width="embedding_dim")
        ... class Encoder: ...
        >>> encoder = Encoder()
        >>> encoder.__setstate__({"width": 8})
        >>> encoder.embedding_dim
        8
    """

    def decorate(cls: Any) -> Any:
        defined_setstate = vars(cls).get("__setstate__")

        def set_state(self: Any, state: dict[str, Any]) -> None:
            state = {renamed.get(name, name): value for name, value in state.items()}
            if defined_setstate:
                defined_setstate(self, state)
            else:
                getattr(super(cls, self), "__setstate__", vars(self).update)(state)

        cls.__setstate__ = set_state
        return cls

    return decorate


class MovedClassFinder:
    """Import hook that resolves the former paths in `MOVED_CLASSES`, and imports nothing early.

    A module that still exists is loaded as usual and gains a `__getattr__` for the classes that
    left it. A module that no longer exists becomes an empty package with that `__getattr__`.
    """

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        prefix = f"{name}."
        if not name.startswith("torchml.") or not any(k.startswith(prefix) for k in MOVED_CLASSES):
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None or spec.loader is None:  # A leftover `__pycache__` has no loader.
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        execute_source = spec.loader.exec_module

        def execute_and_forward(module: ModuleType) -> None:
            execute_source(module)
            self.exec_module(module)

        # A zip archive's loader serves many modules, so only this module's copy is patched.
        spec.loader = copy(spec.loader)
        spec.loader.exec_module = execute_and_forward
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        lazy_getattr = vars(module).get("__getattr__")

        def get_moved_class(name: str) -> Any:
            if current_path := MOVED_CLASSES.get(f"{module.__name__}.{name}"):
                return resolve_name(current_path)
            if lazy_getattr:
                return lazy_getattr(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = get_moved_class


def install_import_hook() -> None:
    """Put `MovedClassFinder` first in `sys.meta_path`. It only handles modules of torchml."""
    sys.meta_path.insert(0, MovedClassFinder())
