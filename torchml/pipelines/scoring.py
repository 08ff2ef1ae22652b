"""Compute and report a run's retrieval scores, open-set error rates and label issues."""

from typing import Any

import numpy as np
import pandas as pd

from torchml.estimators import RGMLClassifier
from torchml.evaluation import class_scores, knn_accuracy, retrieval_scores
from torchml.evaluation.retrieval_set import RetrievalSet
from torchml.pipelines.outputs import write_csv
from torchml.pipelines.run import ReportFunction, Run
from torchml.search import Gallery, format_error_rates

# The masks of the queries and of the gallery, and the groups. Each has shape (n_samples,).
RetrievalSplit = tuple[np.ndarray, np.ndarray, np.ndarray | None]

_CLASS_SCORE_NAMES = "map_at_r", "recall_at_1", "recall_at_5"
_SCORE_NAMES = "precision_at_1", "r_precision", *_CLASS_SCORE_NAMES
# The scores that are reported, in this order.
_TITLES = {
    "recall_at_1": "Recall@1",
    "recall_at_5": "Recall@5",
    "knn_accuracy": "3-NN accuracy",
    "map_at_r": "MAP@R",
    "ndcg_at_10": "nDCG@10",
}
# The number of classes listed under "Most confused". classes.csv has every class.
_MAX_REPORTED_CONFUSIONS = 5


def report_retrieval_scores(
    run: Run, stages: dict[str, Any], labels: np.ndarray, split: RetrievalSplit
) -> dict[str, Any]:
    """Score each stage's embeddings, and write the last stage's scores per class.

    Returns:
        The scores by stage, the last stage's scores after re-ranking under "reranked", and the
        number of queries that have no positive to retrieve under "unscored".
    """
    queries, gallery, groups = split
    k, stage_scores, last_stage = int(np.clip(gallery.sum() - 1, 1, 3)), {}, list(stages)[-1]
    for stage, embeddings in stages.items():
        inputs: dict[str, Any] = {"embeddings": embeddings[queries], "labels": labels[queries]}
        inputs |= {} if groups is None else {"groups": groups[queries]}
        if (queries != gallery).any():
            inputs |= {"gallery": embeddings[gallery], "gallery_labels": labels[gallery]}
            inputs |= {} if groups is None else {"gallery_groups": groups[gallery]}
        scores = retrieval_scores(**inputs, scores=_SCORE_NAMES, rerank=stage == last_stage)
        stage_scores[stage] = {"knn_accuracy": knn_accuracy(**inputs, k=k)}
        stage_scores[stage] |= {name: scores[name] for name in _SCORE_NAMES}
    report_score_table(stage_scores, run.report)
    reranked = {name: scores[f"reranked_{name}"] for name in _SCORE_NAMES}
    cells = (f"{title} {reranked[name]:.1%}" for name, title in _TITLES.items() if name in reranked)
    run.report(f"With re-ranking: {', '.join(cells)}")
    if unscored := int((RetrievalSet(**inputs).count_positives() == 0).sum()):
        run.report(f"Recall and MAP@R exclude {unscored:,} queries that have no correct match")
    per_class = class_scores(**inputs, scores=_CLASS_SCORE_NAMES)
    write_csv(per_class.round(6).reset_index(), run.staging_path / "classes.csv")
    confused = per_class[per_class.confusions > 0].nlargest(_MAX_REPORTED_CONFUSIONS, "confusions")
    run.report("Most confused:" if len(confused) else "No class was taken for another")
    for row in confused.itertuples():
        count = f"{row.confusions} of {row.queries}"
        run.report(f"  {row.Index} taken for {row.confused_with}: {count}")
    return stage_scores | {"reranked": reranked, "unscored": unscored}


def report_score_table(stage_scores: dict[str, Any], report: ReportFunction) -> None:
    """Report a table with a column for each stage and a line for each score."""
    report(" " * 13 + "".join(f" {stage:>10}" for stage in stage_scores))
    for name, title in _TITLES.items():
        if cells := [f" {s[name]:10.1%}" for s in stage_scores.values() if name in s]:
            report(f"{title:13}{''.join(cells)}")


def report_open_set_rates(gallery: Gallery, report: ReportFunction) -> dict[str, Any]:
    """Report the false-accept and false-reject rates of `predict`, and return them for JSON."""
    rates = gallery.measure_error_rates()
    report(format_error_rates(rates))
    return {name: np.asarray(value).item() for name, value in rates._asdict().items()}


def report_label_issues(
    run: Run, features: np.ndarray, labels: np.ndarray, ids: pd.Series, conflicts: Any = None
) -> pd.DataFrame:
    """Write the samples whose label is less probable than another, and report their count.

    Args:
        features: Shape (n_samples, n_features).
        labels: Shape (n_samples,).
        ids: Each sample's file or row number. Its name and index become those of the result.
        conflicts: Label issues that are known without the audit. They are listed first.

    Returns:
        The label issues, by increasing label confidence.
    """
    classifier = RGMLClassifier().fit(features, labels)
    issues, label_count = classifier.doubtful_labels(pd.Series(labels, ids.index)), len(labels)
    issues.insert(0, ids.name, ids[issues.index])
    if conflicts is not None and len(conflicts):
        issues, label_count = pd.concat([conflicts, issues]), label_count + len(conflicts)
    write_csv(issues.round({"confidence": 6}), run.staging_path / "doubtful_labels.csv")
    if count := len(issues):
        summary = f"{count:,} of the {label_count:,} labels ({count / label_count:.1%}) look wrong"
        run.report(f"{summary}. {run.path / 'doubtful_labels.csv'} lists them")
    elif classifier.conclusive_:
        run.report("No label looks wrong")
    if not classifier.conclusive_:
        reason = "in these features, the classes overlap or have too few samples"
        run.report(f"The audit cannot tell label noise from hard samples: {reason}")
    return issues
