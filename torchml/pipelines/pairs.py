"""The pipeline for matching pairs of images or feature vectors."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from torch.nn.functional import normalize

from torchml.checks.copies import originals
from torchml.checks.features import validate_features
from torchml.datasets import ImageFolder, hold_out_pairs, read_pairs
from torchml.evaluation import embed, pair_scores
from torchml.head import fit_head
from torchml.io.inputs import read_features
from torchml.pipelines.config import RunConfig
from torchml.pipelines.network_run import PLACEHOLDER_PREPROCESSING, NetworkRun
from torchml.pipelines.run import ReportFunction, RunResult
from torchml.pipelines.scoring import report_score_table
from torchml.search import Gallery
from torchml.training import ImageModel, extract_features


def run_pair_pipeline(config: RunConfig, report: ReportFunction = print) -> RunResult:
    """Fit a head on matching pairs, score it on held-out queries, and save it with a gallery.

    Args:
        config: Its `data.path` is an image directory or an .npz of features, and `data.pairs` is
            a CSV of queries and their matches.
        report: Receives each line of progress and results.

    Returns:
        The run directory, an `ImageModel` for images or a `MetricHead` for features, and the
        scores. Only the main process fits a model, so on any other the model is None.
    """
    run, source = NetworkRun(config, "pairs", report), Path(config.data.path or "")
    if config.data.pairs is None:
        raise ValueError("a run on pairs needs data.pairs")
    if source.is_dir():
        images = ImageFolder.scan(source, PLACEHOLDER_PREPROCESSING, labelled=False)
        pairs, ids = read_pairs(config.data.pairs, images.files, source), images.paths
        images.thumbnails()  # Raises for unreadable images before the slow feature extraction.
        backbone, images, head_options = run.create_backbone(images)
    else:
        backbone, features = None, validate_features(read_features(source), str(source))
        ids, head_options = np.arange(len(features)), {"out_features": config.model.rank}
        pairs = read_pairs(config.data.pairs, ids.tolist())
    with run.open_directory(sha256(pairs.tobytes()).hexdigest()):
        if backbone:
            features = extract_features(backbone, images, config.data.cache)
        if not run.is_main:
            return RunResult(run.path, None, {})
        # Duplicates share one index, so that a held-out query's duplicate is not trained on, and
        # a match's duplicate does not count as a wrong result.
        canonical_indices = originals(features).numpy()
        pairs = np.unique(canonical_indices[pairs], axis=0)
        gallery_indices = np.union1d(np.setdiff1d(canonical_indices, pairs[:, 0]), pairs[:, 1])
        if (is_self_pair := pairs[:, 0] == pairs[:, 1]).all():
            raise ValueError("every pair joins an item to itself or to an exact duplicate")
        if is_self_pair.any():
            report(f"Left out {is_self_pair.sum():,} pairs of an item and its exact duplicate")
        seed = config.train.seed
        train_pairs, holdout_pairs = hold_out_pairs(pairs[~is_self_pair], config.data.holdout, seed)
        if not len(train_pairs):
            raise ValueError("holding out leaves no pair to train on. Pass --data.holdout 0")
        report(f"Training on {len(train_pairs):,} pairs, and holding out {len(holdout_pairs):,}")
        fit_indices: Any = np.setdiff1d(canonical_indices, holdout_pairs[:, 0])
        fit_pairs = np.searchsorted(fit_indices, train_pairs)
        head = fit_head(features[fit_indices].to(run.device), pairs=fit_pairs, **head_options)
        model: Any = ImageModel(backbone, head) if backbone else head
        embeddings: Any = embed(head, features)[0]
        gallery = Gallery(embeddings[gallery_indices], ids=ids[gallery_indices], model=model)
        report(f"The gallery holds the {len(gallery):,} items that are not only queries")
        scores = {}
        if len(holdout_pairs):
            baseline_features = features[:, -backbone.last_width :] if backbone else features
            vectors_by_method = {"cosine": normalize(baseline_features), "head": embeddings}
            for method, vectors in vectors_by_method.items():
                scores[method] = pair_scores(vectors, holdout_pairs, gallery_indices)
            report_score_table(scores, report)
        return run.commit(model, scores, gallery)
