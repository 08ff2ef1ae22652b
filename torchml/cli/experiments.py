"""Reproduce a published experiment, and print its results beside the published ones."""

from pathlib import Path

from matplotlib.figure import Figure
from sklearn.datasets import load_iris

from torchml import plot
from torchml.datasets.tables.classic import load_classic_table
from torchml.experiments import subspace, table1
from torchml.pipelines.config import RunConfig
from torchml.pipelines.options import validate_options
from torchml.pipelines.outputs import find_unused_path, write_figure


def run_experiment(config: RunConfig) -> None:
    """Run the experiment that `config.job` names, and save its figures."""
    validate_options(config, config.job)
    is_table1, settings = config.job == "table1", getattr(config, config.job)
    run, keys = (_run_table1, ["plot"]) if is_table1 else (_run_subspace, ["views", "weights"])
    figure_paths = {key: getattr(settings, key) for key in keys}
    for key, path in figure_paths.items():
        if Path(path).suffix[1:].lower() not in Figure().canvas.get_supported_filetypes():
            raise ValueError(f"{config.job}.{key} must name an image such as a.png, got {path!r}")
    for figure, path in zip(run(config), figure_paths.values(), strict=True):
        write_figure(figure, output_path := find_unused_path(Path(path)))
        print(f"Saved {output_path}")


def _run_table1(config: RunConfig) -> list[Figure]:
    repeats, names, errors = config.table1.repeats, config.table1.tables, {}
    if not names:
        raise ValueError("table1.tables is empty")
    try:
        datasets = {name: load_classic_table(name, config.data.root) for name in names}
    except OSError as error:
        raise OSError(f"{error}. Pass its directory as --data.root, or set table1.tables") from None
    print(f"5-NN error in percent over {repeats} splits, and (the published figure)")
    for name, (features, labels) in datasets.items():
        errors[title := name.title()] = table1.table1_errors(name, features, labels, repeats)
        print(f"\n{title:14}", *(f"{f'{rate:.0%} wrong':>15}" for rate in table1.NOISE_RATES))
        for method, published_errors in table1.PUBLISHED_ERRORS[name].items():
            cells = zip(errors[title][method], published_errors, strict=True)
            print(
                f"{method:14}", *(f"{error:7.2f} ({published:5.2f})" for error, published in cells)
            )
    print()
    return [plot.error_against_noise(table1.NOISE_RATES, errors)]


def _run_subspace(config: RunConfig) -> list[Figure]:
    settings = config.subspace
    if settings.data == "iris":
        iris, published = load_iris(), subspace.PUBLISHED_IRIS_ACCURACIES
        x, y = iris.data, iris.target_names[iris.target]
    else:
        root, published = Path(config.data.root, settings.data), {}
        x, y = subspace.image_rows(root, settings.classes, settings.features, config.data.cache)
    fold_count = 2 * settings.repeats
    print(f"{settings.data}: {len(x):,} samples of {len(set(y))} classes, {fold_count} folds")
    options = settings.repeats, settings.pca, settings.one_vs_all
    accuracies, estimator, *last_fold = subspace.subspace_accuracies(x, y, *options)
    print(f"\n{'':18}  accuracy{'  published' if published else ''}")
    for name, accuracy in accuracies.items():
        published_cell = f"  {published[name]:9.2f}" if name in published else ""
        print(f"{name:18}  {accuracy:8.3f}{published_cell}")
    print(f"\nThe last fold kept {estimator.rank_} of {estimator.n_features_in_} dimensions")
    return [plot.task_views(estimator, *last_fold), plot.task_weights(estimator)]
