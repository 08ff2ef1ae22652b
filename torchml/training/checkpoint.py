"""Save and restore the state of a training run between epochs."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from torchml.storage import archive
from torchml.storage.checkpoint_migrations import migrate_checkpoint
from torchml.training.fingerprints import Fingerprint, find_difference

_KIND = "checkpoint"
_KEYS = {"settings", "fingerprints", "states", "history", "seed", "stopped"}


def read_checkpoint_weights(path: Path) -> dict[str, Any]:
    """Return the state dict of the checkpoint's `Objective`, or {} if there is no checkpoint."""
    kind, content = archive.read(path) if path.exists() else (None, {})
    return content["states"]["objective"] if kind == _KIND else {}


@dataclass
class Checkpoint:
    """The state of a run between two epochs.

    Attributes:
        path: The checkpoint's file.
        objects: The objects whose state dicts are saved. `"objective"` holds the model and loss.
        settings: The hyperparameters, which must be equal in a resumed run.
        fingerprints: Those of the data, the model and the loss, which must match too.
        history: The record of each finished epoch.
        is_stopped: Whether a callback ended the run.
        seed: Each epoch is seeded from this, so no generator's state needs saving.
    """

    path: Path
    objects: dict[str, Any]
    settings: dict[str, Any]
    fingerprints: dict[str, Fingerprint]
    history: list[dict[str, float]] = field(default_factory=list)
    is_stopped: bool = False
    seed: int = field(default_factory=lambda: int(torch.randint(2**31, ())))

    def save(self) -> None:
        """Replace the file atomically."""
        states = {name: stateful.state_dict() for name, stateful in self.objects.items()}
        content = {"settings": self.settings, "fingerprints": self.fingerprints, "states": states}
        progress = {"history": self.history, "seed": self.seed, "stopped": self.is_stopped}
        archive.write(self.path, _KIND, content | progress)

    def restore(self) -> None:
        """Load the file, if it exists. After an error, the model and the loss are unchanged."""
        if not self.path.exists():
            return
        if self.path.is_dir():
            raise ValueError(f"checkpoint must be a file, but {self.path} is a directory")
        kind, content, version, _ = archive.read_archive(self.path)
        if kind != _KIND:
            raise ValueError(f"{self.path} holds a saved {kind}, not a checkpoint")
        self._validate_content(content := migrate_checkpoint(content, version))
        objective = self.objects["objective"]
        initial_state = deepcopy(objective.state_dict())
        try:
            for name, stateful in self.objects.items():
                if name in content["states"]:
                    stateful.load_state_dict(content["states"][name])
        except (RuntimeError, ValueError) as error:
            objective.load_state_dict(initial_state)  # A failed load may be partial.
            self._raise_mismatch(f"another model or loss ({error})")
        self.history, self.seed = content["history"], content["seed"]
        self.is_stopped = content["stopped"]

    def _validate_content(self, content: dict[str, Any]) -> None:
        for name, value in content["settings"].items():
            if value != self.settings.get(name, value):
                self._raise_mismatch(f"{name}={value}, not {self.settings[name]}")
        for name, saved in content["fingerprints"].items():
            if difference := find_difference(saved, self.fingerprints.get(name, saved)):
                self._raise_mismatch(f"another {name}: {difference}")
        unknown_keys = content.keys() - _KEYS
        unknown_keys |= content["settings"].keys() - self.settings.keys()
        unknown_keys |= content["fingerprints"].keys() - self.fingerprints.keys()
        # A run may resume in another precision, with or without a `GradScaler`.
        unknown_keys |= content["states"].keys() - self.objects.keys() - {"scaler"}
        if unknown_keys:
            self._raise_mismatch(f"{sorted(unknown_keys)}, which this run does not have")

    def _raise_mismatch(self, difference: str) -> NoReturn:
        remedy = "Resume with the same data and settings, or pass another checkpoint path"
        raise ValueError(f"{self.path} is from a run with {difference}. {remedy}") from None
