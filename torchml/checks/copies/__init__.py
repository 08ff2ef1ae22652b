"""Duplicate detection for feature vectors, embeddings and images."""

from torchml.checks.copies.samples import find_first_occurrences as find_first_occurrences
from torchml.checks.copies.samples import hash_samples as hash_samples
from torchml.checks.copies.samples import originals as originals
