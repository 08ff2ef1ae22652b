"""Adapt frozen embeddings to a search task, from pairs of a query and its document.

Usage: python examples/text_search.py [FILE.npz]

The file holds a text model's `queries` and `documents`, with `train_pairs` and `test_pairs` of
indices into those two. Without it, the noisy lower half of a digit must retrieve the whole image.
"""

import sys

import numpy as np
import torch
from torch.nn.functional import normalize

import torchml

if sys.argv[1:] and sys.argv[1].endswith(".npz"):
    data = {name: torch.tensor(array) for name, array in np.load(sys.argv[1]).items()}
    queries, documents = data["queries"].float(), data["documents"].float()
    train_pairs, test_pairs = data["train_pairs"], data["test_pairs"]
else:
    torch.manual_seed(0)
    documents, _ = torchml.embed(torch.nn.Flatten(), torchml.datasets.digits().train)
    queries = documents * (torch.arange(64) >= 32) + 0.05 * torch.randn_like(documents)
    all_pairs = torch.arange(len(documents))[:, None].repeat(1, 2)
    train_pairs, test_pairs = all_pairs.tensor_split([800])

train_queries, query_indices = train_pairs[:, 0].unique(return_inverse=True)
pairs = torch.stack([query_indices, len(train_queries) + train_pairs[:, 1]], 1)
head = torchml.fit_head(torch.cat([queries[train_queries], documents]), pairs=pairs)


@torch.no_grad()
def compute_recall(model):
    """Return the fraction of test pairs whose document is among the query's first five results."""
    results = torchml.Gallery(model(documents)).search(model(queries[test_pairs[:, 0]]), k=5)
    return (results.ids == test_pairs[:, 1:].numpy()).any(1).mean()


before, after = compute_recall(normalize), compute_recall(head)
print(f"Recall@5: {before:.1%} by cosine, and {after:.1%} with the head")
