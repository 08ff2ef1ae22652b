"""Validation of labels, tensors and memory, and duplicate detection."""

# The label of an unlabeled sample, as the default `ignore_index` of `nn.CrossEntropyLoss`.
IGNORE_INDEX = -100
