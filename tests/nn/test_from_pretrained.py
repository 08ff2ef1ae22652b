import pytest
import torch
from torch.testing import assert_close

from torchml import nn

transformers = pytest.importorskip("transformers")

CONFIG = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}


class Embedder(transformers.BertPreTrainedModel):
    def __init__(self, config, head=None):
        super().__init__(config)
        self.bert = transformers.BertModel(config)
        self.head = head or nn.MetricHead(nn.Mahalanobis(8))
        self.low_rank, self.subspace = nn.LowRankMahalanobis(8, 4), nn.SubspaceMahalanobis(8, 4)
        self.shared, self.tasks = nn.SharedSubspace(8, 4, 2), nn.MultiTaskMahalanobis(8, 2)
        self.loss = nn.RGMLLoss(3, 8)
        self.post_init()


def test_missing_layers_are_initialized_and_saved_ones_are_kept(tmp_path):
    config = transformers.BertConfig(**CONFIG)
    transformers.BertModel(config).save_pretrained(tmp_path / "encoder")
    model, identity = Embedder.from_pretrained(tmp_path / "encoder"), torch.eye(8)
    for metric in model.head.layer.metric(), model.subspace.metric(), model.tasks.metric(1):
        assert_close(metric, identity)
    for components in model.low_rank.components(), model.shared.components(0):
        assert_close(components @ components.T, identity[:4, :4])
    assert_close(model.loss.class_scatter.data, identity.expand(3, 8, 8))
    assert not model.head.centre.any()

    model = Embedder(config, nn.MetricHead(nn.Mahalanobis.from_metric(3 * identity)))
    model.save_pretrained(tmp_path / "whole")
    loaded = Embedder.from_pretrained(tmp_path / "whole")
    assert_close(loaded.state_dict(), model.state_dict())
    assert_close(loaded.head.layer.metric(), 3 * identity)
    assert hasattr(loaded.head.layer.weight, "manifold")
