"""Save and load estimators, layers and image models, without pickle."""

from torchml.io.saving import MODEL_FILE, ROWS_FILE, load, save, save_run

__all__ = ["MODEL_FILE", "ROWS_FILE", "load", "save", "save_run"]
