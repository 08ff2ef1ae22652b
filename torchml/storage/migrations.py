"""Migrations that both saved files and pickles need. Their keys never follow a rename."""

from typing import Any

import torch


def migrate_v1_predictor(attributes: dict[str, Any]) -> dict[str, Any]:
    """Pop the predictor out of a format 1 `RGMLClassifier`'s fitted `attributes`.

    Returns:
        Its state dict, with the hyperparameters of format 1, so that its outputs are unchanged.
    """
    names = "_centre_", "_basis_", "_weights_", "_panel_"
    center, basis, weights, scorers = map(attributes.pop, names)
    labels, space, pooled = scorers["trusted"], scorers["space"], scorers["pooled"]
    arrays = {
        "centre": center,
        "basis": basis,
        "outside_scales": 0 * center,
        "scorer_weights": weights,
        "background": 0 * labels["masses"],
        "gallery": scorers["gallery"],
        "row_classes": labels["classes"],
        "row_weights": labels["weights"],
        "class_masses": labels["masses"],
        "scatter_floor": space["floor"],
        "whitening": pooled["whitening"],
        "means": pooled["means"],
        "shape_directions": space["directions"],
        **{f"shape_{name}": array for name, array in scorers["shapes"].items()},
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()} | {
        "scatter_share": space["kept"],
        "effective_width": pooled["width"],
        "tails": 30,
        "couplings": (0.3, 20.0),
        "neighbors": 24,
        "falloffs": (1.0, 6.0),
        "vote_offset": 0.1,
        "absent_vote": 0.5,
        "nearest_means": 30,
        "most_voted": 3,
    }
