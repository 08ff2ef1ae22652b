"""Backbones, their cached features, and the training of a head or of the whole model."""

from torchml.training.backbone import Backbone, ImageModel
from torchml.training.features import extract_features
from torchml.training.loop import train, validate
from torchml.training.small_cnn import SmallCNN

__all__ = ["Backbone", "ImageModel", "SmallCNN", "extract_features", "train", "validate"]
