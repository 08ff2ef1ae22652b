"""How time and memory grow with ten times the samples, features, classes or tasks.

Usage: python benchmarks/growth.py [NAME_SUBSTRING]

Each cell runs in a separate process. Memory is the peak beyond what the inputs and imports took.
"""

import contextlib
import multiprocessing
import sys
import tempfile
from pathlib import Path
from time import perf_counter

import numpy as np
import pandas as pd
import psutil
import torch
from memory import get_peak_megabytes
from PIL import Image
from timing import print_header, print_row

import torchml
from torchml import nn
from torchml.cli import main

TABLE_SHAPE = {"samples": 2000, "features": 40, "classes": 10}
BATCH_SHAPE = {"samples": 256, "features": 128, "classes": 12}


def sample_data(samples, features, classes, tasks=None):
    """Return classes that differ in ten hidden directions, and overlap a little."""
    rng, count = np.random.default_rng(0), tasks or 1
    y = np.arange(samples) % classes
    hidden = 1.5 * rng.normal(size=(classes, 10))[y] + rng.normal(size=(samples, 10))
    x = hidden @ rng.normal(size=(10, features)) + rng.normal(size=(samples, features))
    if tasks:
        y = np.stack([rng.permutation(classes)[y] // 2 for _ in range(count)], 1)
    return x.astype("float32"), y


def prepare_fit(make):
    def prepare(**size):
        x, y = sample_data(**size)
        return lambda: make().fit(x, y)

    return prepare


def prepare_partial_fit(make):
    def prepare(**size):
        x, y = sample_data(**size)

        def run_workload():
            model = make()
            for start in range(0, len(x), 1000):
                model.partial_fit(x[start : start + 1000], y[start : start + 1000])
            return model.components_

        return run_workload

    return prepare


def prepare_call(function):
    def prepare(**size):
        x, y = sample_data(**size)
        return lambda: function(x, y)

    return prepare


def prepare_fitted(use):
    def prepare(**size):
        x, y = sample_data(**size)
        model = torchml.RGMLClassifier().fit(x, y)
        return lambda: use(model, x)

    return prepare


def save_and_load(model, x):
    torchml.save(model, "model")
    torchml.load("model")


def prepare_step(make_layer, make_loss):
    """A training step of the layer, the loss and the optimizer."""

    def prepare(**size):
        x, y = map(torch.tensor, sample_data(**size))
        layer, loss = make_layer(**size), make_loss(**size)
        optimizer = torchml.optim.RiemannianAdamW([*layer.parameters(), *loss.parameters()])
        return lambda: (optimizer.zero_grad(), loss(layer(x), y).backward(), optimizer.step())

    return prepare


def prepare_table_command(embed):
    def prepare(**size):
        x, y = sample_data(**size)
        pd.DataFrame(x).assign(label=y).to_csv("table.csv", index=False)
        if embed:
            pd.DataFrame(x[:200]).assign(label=y[:200] % 5).to_csv("few.csv", index=False)
            main(["run", "few.csv", "--out=run", f"--model.rank={x.shape[1]}"])
        return lambda: main(["embed", "run", "table.csv"] if embed else ["run", "table.csv"])

    return prepare


def prepare_image_command(samples, classes):
    rng = np.random.default_rng(0)
    patterns = rng.integers(200, size=(classes, 4, 4, 3))
    for index in range(samples):
        path = Path(f"images/{index % classes}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = patterns[index % classes] + rng.integers(55, size=(4, 4, 3))
        Image.fromarray(pixels.astype("uint8")).resize((200, 150)).save(path)
    return lambda: main(["run", "images", "--model.image_size=64", "--data.cache=null"])


def create_lmnn_loss(**_):
    return nn.LMNNLoss()


def create_multi_task_loss(**_):
    return nn.MultiTaskLoss(nn.LMNNLoss())


def create_low_rank(features, **_):
    return nn.LowRankMahalanobis(features, 64)


WORKLOADS = {
    "`Mahalanobis` step": (
        prepare_step(lambda features, **_: nn.Mahalanobis(features), create_lmnn_loss),
        BATCH_SHAPE,
    ),
    "`LowRankMahalanobis`, `LMNNLoss` step": (
        prepare_step(create_low_rank, create_lmnn_loss),
        BATCH_SHAPE,
    ),
    "`MetricHead`, `RGMLLoss` step": (
        prepare_step(
            lambda **s: nn.MetricHead(create_low_rank(**s)),
            lambda classes, **_: nn.RGMLLoss(classes, 64),
        ),
        BATCH_SHAPE,
    ),
    "`SharedSubspace`, `MultiTaskLoss` step": (
        prepare_step(
            lambda features, tasks, **_: nn.SharedSubspace(features, 64, tasks),
            create_multi_task_loss,
        ),
        BATCH_SHAPE | {"tasks": 3},
    ),
    "`MultiTaskMahalanobis` step": (
        prepare_step(
            lambda features, tasks, **_: nn.MultiTaskMahalanobis(features, tasks),
            create_multi_task_loss,
        ),
        BATCH_SHAPE | {"tasks": 3},
    ),
    **{
        f"`{name}`": (prepare_fit(getattr(torchml, name)), TABLE_SHAPE)
        for name in ("SCM", "GMML", "RGML", "ITML", "LMNN", "RGMLClassifier")
    },
    '`RGML("tyler")`': (prepare_fit(lambda: torchml.RGML("tyler")), TABLE_SHAPE),
    **{
        f"`{name}`": (
            prepare_fit(getattr(torchml, name)),
            TABLE_SHAPE | {"samples": 1000, "tasks": 2},
        )
        for name in ("SharedSubspaceLMNN", "MultiTaskLMNN")
    },
    "`SCM.partial_fit`": (prepare_partial_fit(torchml.SCM), TABLE_SHAPE),
    "`RGML.partial_fit`": (prepare_partial_fit(torchml.RGML), TABLE_SHAPE),
    "`RGMLClassifier.predict`": (prepare_fitted(lambda model, x: model.predict(x)), TABLE_SHAPE),
    "`save` and `load`": (prepare_fitted(save_and_load), TABLE_SHAPE),
    "`fit_head`": (prepare_call(torchml.fit_head), TABLE_SHAPE | {"features": 200}),
    "`embed`": (
        prepare_call(lambda x, y: torchml.embed(torch.nn.Linear(x.shape[1], 64), x)),
        TABLE_SHAPE,
    ),
    "`knn_accuracy`": (prepare_call(torchml.knn_accuracy), TABLE_SHAPE),
    "`retrieval_scores`": (prepare_call(torchml.retrieval_scores), TABLE_SHAPE | {"classes": 50}),
    "`torchml run` on a table": (prepare_table_command(embed=False), TABLE_SHAPE),
    "`torchml embed` on a table": (prepare_table_command(embed=True), TABLE_SHAPE),
    "`torchml run` on images": (prepare_image_command, {"samples": 500, "classes": 10}),
}


def measure_workload(name, size):
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        open("log", "w") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        run_workload = WORKLOADS[name][0](**size)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before, times = psutil.Process().memory_info().rss / 2**20, []
        while sum(times) < 0.5:
            start = perf_counter()
            run_workload()
            times.append(perf_counter() - start)
            if len(times) == 1:
                megabytes = get_peak_megabytes() - before
        return min(times), max(megabytes, 1)


if __name__ == "__main__":
    axes = ["samples", "features", "classes", "tasks"]
    print_header("Time and memory", ["workload", "base size", *(f"10x {axis}" for axis in axes)])
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["__main__", "torchml.pipelines.table", "torchml.pipelines.images", "timm"]
    )
    with context.Pool(1, maxtasksperchild=1) as pool:
        for name, (_, size) in WORKLOADS.items():
            if not all(text in name for text in sys.argv[1:]):
                continue
            seconds, megabytes = pool.apply(measure_workload, (name, size))
            cells = [f"{1e3 * seconds:,.1f} ms, {megabytes:.0f} MB"]
            for axis in axes:
                scaled = axis in size and pool.apply(
                    measure_workload, (name, size | {axis: 10 * size[axis]})
                )
                cells.append(f"{scaled[0] / seconds:.1f}x, {scaled[1]:.0f} MB" if scaled else "")
            print_row([name, *cells])
