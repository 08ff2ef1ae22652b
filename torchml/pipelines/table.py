"""The pipeline for a table: select an estimator by cross-validation, and save it."""

from hashlib import sha256
from typing import Any

import numpy as np
import pandas as pd

from torchml import plot
from torchml.datasets import TableSplit, Targets, read_tables
from torchml.estimators import TableModel, compare_estimators, compare_for_targets
from torchml.estimators.comparison import MAJORITY, compute_sample_scores, predict_targets
from torchml.estimators.table_gallery import build_table_gallery
from torchml.pipelines import scoring
from torchml.pipelines.config import RunConfig
from torchml.pipelines.outputs import write_figure
from torchml.pipelines.run import ReportFunction, Run, RunResult
from torchml.search import Gallery

_FitResult = tuple[TableModel, dict[str, Any], Gallery]

# More columns would scroll off the screen. scores.json has them all.
_MAX_REPORTED_COLUMNS = 10


def run_table_pipeline(config: RunConfig, report: ReportFunction = print) -> RunResult:
    """Compare the estimators by cross-validation, refit the best, and save it with a gallery.

    With one column of classes, it also estimates the label noise and lists the label issues.

    Args:
        config: Its `data.path` is a table or an .npz of features. The target is one column of
            classes, several such columns, or a continuous column.
        report: Receives each line of progress and results.

    Returns:
        The run directory, the `TableModel` and the scores.
    """
    run, rank = Run(config, "table", report), config.model.rank
    keys = "label", "ignore", "keep", "group", "test", "gallery", "decimal"
    reader_options = {key: getattr(config.data, key) for key in keys}
    split = read_tables(config.data.path or "", report=report, **reader_options)
    features, labels, targets = split.train.rows, split.train.labels, split.targets
    classes = "" if targets else f" in {len(set(labels)):,} classes"
    report(f"{len(features):,} rows of {features.shape[1]:,} features{classes}")
    if rank and rank > features.shape[1]:
        raise ValueError(f"model.rank={rank} exceeds the {features.shape[1]} features")
    options = {"groups": split.train.groups, "rank": rank, "seed": config.train.seed}
    with run.open_directory(sha256(np.ascontiguousarray(features).data).hexdigest()):
        if targets:
            model, scores, gallery = _fit_targets(split, targets, options, report)
        else:
            model, scores, gallery = _fit_classes(run, split, options)
        importances = model.column_shares(features)
        report("\nThe columns that the distance relies on:")
        for name, importance in importances.head(_MAX_REPORTED_COLUMNS).items():
            report(f"{importance:6.1%}  {name}")
        write_figure(plot.column_shares(importances), run.staging_path / "columns.png")
        colors = targets.unpacked(labels).iloc[:, 0] if targets else pd.Series(labels)
        continuous = bool(targets and targets.continuous)
        figure = plot.embedding_map(model.embed(features), colors, continuous=continuous)
        write_figure(figure, run.staging_path / "map.png")
        return run.commit(model, scores | {"columns": importances.to_dict()}, gallery)


def _fit_classes(run: Run, split: TableSplit, options: dict[str, Any]) -> _FitResult:
    train, test, searched = split.train, split.test, split.gallery or split.train
    comparison = compare_estimators(train.rows, train.labels, **options)
    _report_comparison(comparison, options["rank"], run.report)
    model = TableModel(split.columns, comparison.estimator)
    gallery, distance = build_table_gallery(model, train, split.gallery, test, seed=options["seed"])
    keys = "best", "saved", "expected", "beats_majority", "unscored", "balanced_accuracy"
    scores = {key: getattr(comparison, key) for key in keys}
    scores["judged_by"] = "balanced_accuracy" if comparison.is_balanced else "knn_accuracy"
    scores |= {"knn_accuracy": comparison.accuracy, "match_threshold": distance}
    scores["open_set"] = scoring.report_open_set_rates(gallery, run.report)
    if test:
        run.report(f"\nScoring {len(test.rows):,} rows against a gallery of {len(searched.rows):,}")
        features, labels = np.r_[test.rows, searched.rows], np.r_[test.labels, searched.labels]
        stages = {"euclidean": features, "saved": model.embed(features)}
        is_query = np.arange(len(features)) < len(test.rows)
        results = scoring.report_retrieval_scores(run, stages, labels, (is_query, ~is_query, None))
        scores |= {"test": results["saved"], "reranked": results["reranked"]}
    scoring.report_label_issues(run, train.rows, train.labels, pd.Series(train.ids, name="row"))
    return model, scores, gallery


def _fit_targets(split: TableSplit, targets: Targets, options: Any, report: Any) -> _FitResult:
    searched, continuous = split.gallery or split.train, targets.continuous
    x, y = split.train.rows, targets.unpacked(split.train.labels)
    comparison = compare_for_targets(x, y, continuous=continuous, **options)
    measure, score_format = comparison.measure, ".3f" if continuous else ".1%"
    report(f"\n{'':18}  {measure:>17}")
    for name, score in comparison.scores.items():
        report(f"{name:18}  {score:17{score_format}}{'  saved' * (name == comparison.saved)}")
    report(f"\nExpect {comparison.expected:{score_format}} on new rows")
    if not comparison.beats_baseline:
        report(f"Nothing clearly beats predicting the {'mean' if continuous else 'majority'}")
    model = TableModel(split.columns, comparison.estimator, targets)
    embeddings = model.embed(searched.rows)
    keys = "saved", "expected", "beats_baseline", "scores"
    scores = {"judged_by": measure} | {key: getattr(comparison, key) for key in keys}
    if test := split.test:
        gallery_y, test_y = targets.unpacked(searched.labels), targets.unpacked(test.labels)
        predictions = predict_targets(model.embed(test.rows), embeddings, gallery_y, continuous)
        score = float(compute_sample_scores(predictions, test_y, measure).mean())
        report(f"On the {len(test_y):,} test rows, the {measure} is {score:{score_format}}")
        scores["test"] = score
    return model, scores, Gallery(embeddings, searched.labels, searched.ids, model=model)


def _report_comparison(comparison: Any, rank: int | None, report: ReportFunction) -> None:
    best, saved, is_balanced = comparison.best, comparison.saved, comparison.is_balanced
    if comparison.copies:
        report(f"{comparison.copies:,} rows are duplicates of others, and count once in the scores")
    if count := comparison.unscored:
        report(f"{count:,} rows cannot be scored, as no other row or group has their label")
    report(f"\n{'':14}  3-NN accuracy{'  balanced' * is_balanced}")
    for name, accuracy in comparison.accuracy.items():
        balanced = f"{comparison.balanced_accuracy[name]:10.1%}" * is_balanced
        report(f"{name:14}  {accuracy:13.1%}{balanced}{'  saved' * (name == saved)}")
    report("")
    if is_balanced:
        report("The classes differ in size, so the mean of their accuracies, 'balanced', decides")
    report(f"Expect {'a balanced ' * is_balanced}{comparison.expected:.1%} on new rows")
    if not comparison.beats_majority:
        report("Nothing clearly beats always answering the largest class")
    if best == saved and comparison.accuracy[best] < comparison.accuracy[MAJORITY]:
        report(f"{best} finds more of the small classes, but the majority is right more often")
    if rank and best != saved:
        report(f"At model.rank={rank} the saved model is no better than the baseline {best}")
