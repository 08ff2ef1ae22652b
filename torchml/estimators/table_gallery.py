"""Build the nearest-neighbor search index (`Gallery`) of a `TableModel`, and calibrate it."""

import numpy as np
from sklearn.base import clone

from torchml.datasets.tables.reading import EncodedTable
from torchml.estimators.scm import SCM
from torchml.estimators.table_model import TableModel
from torchml.search import Gallery
from torchml.training.thresholds import calibrate_gallery


def build_table_gallery(
    model: TableModel,
    train: EncodedTable,
    gallery: EncodedTable | None = None,
    test: EncodedTable | None = None,
    *,
    seed: int = 0,
) -> tuple[Gallery, float | None]:
    """Build and calibrate the gallery of a table.

    Args:
        model: The fitted model.
        train: The samples that it was fitted on.
        gallery: The samples to search. By default, `train`.
        test: Held-out samples, which set the confidence and the false-reject threshold.
        seed: Seeds the choice of held-out classes and samples.

    Returns:
        The gallery, and the result of `set_thresholds`.
    """
    tables = [table for table in (train, gallery, test) if table]
    features = np.vstack([table.rows for table in tables])
    labels = np.concatenate([table.labels for table in tables])
    table_indices = np.repeat(range(len(tables)), [len(table.rows) for table in tables])
    train_mask, gallery_mask = table_indices == 0, table_indices == (1 if gallery else 0)
    embeddings, ids = model.embed(features), (gallery or train).ids
    result = Gallery(embeddings[gallery_mask], labels[gallery_mask], ids, model=model)

    def refit(mask: np.ndarray) -> np.ndarray:
        if model.estimator is None or isinstance(model.estimator, SCM):
            return embeddings  # These use no labels.
        estimator = clone(model.estimator).fit(features[mask], labels[mask].astype(str))
        return estimator.transform(features)

    masks = train_mask, gallery_mask, ~train_mask & ~gallery_mask
    return result, calibrate_gallery(result, embeddings, labels, masks, train.groups, refit, seed)
