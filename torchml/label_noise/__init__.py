"""Label noise estimation: leave-one-out class scorers, and a noise model fitted by EM."""

from torchml.label_noise.audit import LabelAudit, audit_labels, screen_labels
from torchml.label_noise.predictor import ClassPredictor
