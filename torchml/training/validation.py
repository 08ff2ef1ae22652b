"""Score a model on held-out data."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from torchml.evaluation import embed, knn_accuracy, retrieval_scores

Data = Dataset[Any] | DataLoader[Any]
Scorer = Callable[[nn.Module], dict[str, float]]


def validate(model: nn.Module, data: Data, gallery: Data | None = None) -> dict[str, float]:
    """Embed labeled data in evaluation mode, and score its nearest neighbors.

    Args:
        model: Maps a batch of inputs to embeddings of shape (batch_size, embedding_dim).
        data: The queries, as a dataset or loader of (input, label) pairs.
        gallery: The samples that they search, in the same form. By default they search each other.

    Returns:
        `"knn_accuracy"` with k = 3, and the scores of `retrieval_scores`.

    Examples:
        >>> labels = torch.arange(16) % 4
        >>> features = torch.eye(4)[labels] + 0.1 * torch.rand(16, 4)
        >>> data = torch.utils.data.TensorDataset(features, labels)
        >>> torchml.training.validate(torchml.nn.Mahalanobis(4), data)["map_at_r"]
        1.0
    """
    references = () if gallery is None else _embed_labeled(model, gallery, "gallery")
    return compute_validation_scores(*_embed_labeled(model, data, "validation data"), *references)


def run_scorer(scorer: Scorer, model: nn.Module, is_selecting: bool) -> dict[str, float]:
    """Call `scorer` on the model in evaluation mode. Selecting an epoch needs `"map_at_r"`."""
    modes = {module: module.training for module in model.modules()}
    try:
        scores = scorer(model.eval())
    finally:
        for module, training in modes.items():
            module.training = training
    if not isinstance(scores, Mapping):
        raise TypeError(f"a validation function must return a dict of scores, not {scores!r}")
    if is_selecting and "map_at_r" not in scores:
        raise ValueError(f"keep_best and patience need 'map_at_r', but got only {list(scores)}")
    return to_python_numbers(scores)


def to_python_numbers(record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` with its torch and NumPy values converted to Python numbers."""
    return {name: x.tolist() if hasattr(x, "tolist") else x for name, x in record.items()}


def compute_validation_scores(
    embeddings: Tensor,
    labels: Any,
    gallery: Tensor | None = None,
    gallery_labels: Any = None,
    groups: Any = None,
) -> dict[str, float]:
    """Return `"knn_accuracy"` and the scores of `retrieval_scores`, which has these arguments."""
    arguments = embeddings, labels, gallery, gallery_labels
    k = max(1, min(3, len(labels) - 1 if gallery is None else len(gallery)))
    accuracy = knn_accuracy(*arguments, k=k, groups=groups)
    return {"knn_accuracy": accuracy} | retrieval_scores(*arguments, groups=groups)


def _embed_labeled(model: nn.Module, data: Data, name: str) -> tuple[Tensor, Any]:
    embeddings, labels = embed(model, data)
    if labels is None:
        raise ValueError(f"the {name} has no labels. It must give (input, label) pairs")
    return embeddings.to(next(model.parameters(), embeddings).device), labels
