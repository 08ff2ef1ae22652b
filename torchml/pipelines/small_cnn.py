"""The pipeline that trains a small CNN from scratch on a built-in dataset."""

import numpy as np
import torch
from torch import nn
from torchvision.transforms.functional import to_pil_image

from torchml.datasets import balanced_loader, digits, fashion_mnist
from torchml.evaluation import embed
from torchml.head import fit_head
from torchml.nn import LowRankMahalanobis, Mahalanobis, MetricHead
from torchml.pipelines.config import RunConfig
from torchml.pipelines.network_run import NetworkRun
from torchml.pipelines.run import CHECKPOINT_FILE, ReportFunction, RunResult
from torchml.training import SmallCNN, train
from torchml.training.checkpoint import read_checkpoint_weights


def run_small_cnn_pipeline(config: RunConfig, report: ReportFunction = print) -> RunResult:
    """Train a `SmallCNN` with a metric head, score it before and after, and save it.

    Args:
        config: Its `data.name` is the dataset.
        report: Receives each line of progress and results.

    Returns:
        The run directory, the model as an `nn.Sequential`, and the scores.
    """
    run, name = NetworkRun(config, "small_cnn", report, epochs=20, lr=1e-3), config.data.name
    embedding_dim, rank = config.model.width, config.model.rank
    if rank is not None and rank > embedding_dim:
        raise ValueError(f"model.rank={rank} must be at most model.width={embedding_dim}")
    data = digits() if name == "digits" else fashion_mnist(config.data.root)
    (images, labels), test = data.train.tensors, data.test
    with run.open_directory(name):
        run.report(f"{name}: training on {len(images):,} images on {run.device}")
        run.report(f"Scoring {len(test):,} held-out images")
        # The metric layer takes the convolutional features directly, unless they are too few, or
        # the checkpoint is of format 1, which always has the linear layer.
        has_linear = "model.0.linear.weight" in read_checkpoint_weights(run.path / CHECKPOINT_FILE)
        if (
            embedding_dim <= (feature_count := SmallCNN.features(*images.shape[2:]))
            and not has_linear
        ):
            model = nn.Sequential(SmallCNN(None), head := MetricHead(Mahalanobis(feature_count)))
        else:
            layer = (
                Mahalanobis(embedding_dim)
                if rank is None
                else LowRankMahalanobis(embedding_dim, rank)
            )
            model = nn.Sequential(SmallCNN(embedding_dim), head := MetricHead(layer))
        model.to(run.device).to(memory_format=torch.channels_last)
        initial_embeddings, test_labels = embed(model, test)
        loader = balanced_loader(data.train, labels, **run.sampler_options, device=run.device)
        options = run.prepare_training(labels, head.layer.out_features)
        history = train(model, loader=loader, validation=test, **options)
        model.append(
            fit_head(embed(model, images)[0].to(run.device), labels, rank or embedding_dim)
        )
        stages = {"before": initial_embeddings, "after": embed(model, test)[0]}
        if not run.is_main:
            return RunResult(run.path, model, {})
        split = np.ones(len(test), bool), np.ones(len(test), bool), None
        scoring = stages, test_labels.numpy(), split, lambda index: to_pil_image(test[index][0])
        return run.commit(model, run.score_stages(*scoring, history))
