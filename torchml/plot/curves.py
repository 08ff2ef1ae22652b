"""Learning curves, and test error against label noise."""

from collections.abc import Mapping, Sequence
from math import nan

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

Scores = Mapping[str, float]

_TITLES = {"loss": "training loss", "knn_accuracy": "3-NN accuracy", "map_at_r": "MAP@R"}


def learning_curves(stages: Mapping[str, Scores], history: Sequence[Scores]) -> Figure:
    """Plot the loss and the scores by epoch, with one subplot for each.

    Args:
        stages: Scores by stage name. They are horizontal lines, or bars if `history` is empty.
        history: Scores by epoch, as `train` returns them.
    """
    keys = [key for key in _TITLES if any(key in scores for scores in [*stages.values(), *history])]
    figure = Figure(figsize=(3.6 * len(keys), 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        stage_values = {name: scores[key] for name, scores in stages.items() if key in scores}
        axes.set_title(_TITLES[key])
        if not history:
            axes.bar_label(axes.bar(list(stage_values), list(stage_values.values())), fmt="%.3f")
            axes.margins(y=0.1)
            continue
        values = [scores.get(key, nan) for scores in history]
        axes.plot(range(1, len(history) + 1), values, marker=".", label="validation, by epoch")
        for index, (name, value) in enumerate(stage_values.items(), 1):
            axes.axhline(value, color=f"C{index}", linestyle=":", label=name)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if stage_values:
            axes.legend(frameon=False)
    return figure


def error_against_noise(
    rates: Sequence[float], errors: Mapping[str, Mapping[str, Sequence[float]]]
) -> Figure:
    """Plot test error against label noise, with a subplot per dataset and a line per method.

    Args:
        rates: The noise rates, as fractions.
        errors: `errors[dataset][method]` holds the error in percent at each rate.
    """
    figure = Figure(figsize=(2 + 3.4 * len(errors), 3.8), layout="constrained")
    subplots, percents = figure.subplots(1, len(errors), squeeze=False)[0], [100 * r for r in rates]
    for axes, (dataset, method_errors) in zip(subplots, errors.items(), strict=True):
        for method, values in method_errors.items():
            axes.plot(percents, values, marker="o", markersize=4, label=method)
        axes.set(title=dataset, xlabel="wrong training labels (%)", xticks=percents)
        axes.grid(alpha=0.3)
    subplots[0].set_ylabel("test error (%)")
    handles, labels = subplots[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside right center", frameon=False)
    return figure
