"""Feature extractors: pretrained networks from timm and torchvision, and a small CNN."""

from torchml.training.backbone.pretrained import Backbone, ImageModel
from torchml.training.backbone.small_cnn import SmallCNN

__all__ = ["Backbone", "ImageModel", "SmallCNN"]
