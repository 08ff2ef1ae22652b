"""Pictures. Each function returns a matplotlib `Figure`, and opens no window."""

from torchml.plot.curves import learning_curves
from torchml.plot.images import doubtful_images, nearest_images
from torchml.plot.noise import error_against_noise
from torchml.plot.tasks import task_views, task_weights

__all__ = [
    "doubtful_images",
    "error_against_noise",
    "learning_curves",
    "nearest_images",
    "task_views",
    "task_weights",
]
