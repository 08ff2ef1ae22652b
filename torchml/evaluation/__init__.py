"""Embed a dataset, and score how well the distances agree with its labels."""

from torchml.evaluation.embedding import embed
from torchml.evaluation.ranking import pair_scores
from torchml.evaluation.scores import class_scores, knn_accuracy, query_scores, retrieval_scores
from torchml.evaluation.verification import match_threshold, verification_scores
