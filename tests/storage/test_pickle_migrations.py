import pickle
import subprocess
import sys
from dataclasses import dataclass
from pkgutil import resolve_name

import pytest
from torch import nn

from torchml.storage.pickles import MOVED_CLASSES, migrate_attributes

MOVES_SCRIPT = """
import pickle, torchml
from torchml.storage.pickles import MOVED_CLASSES

# A deleted package, a module that still exists, and a package that loads its names lazily.
for module in "torchml.deleted.module", "torchml.storage.files", "torchml.io":
    MOVED_CLASSES[f"{module}.Former"] = "fractions.Fraction"
    assert pickle.loads(f"c{module}\\nFormer\\n.".encode()).__name__ == "Fraction"
assert torchml.storage.files.Path and not hasattr(torchml.storage.files, "Other")
"""


def test_every_former_path_unpickles_to_the_current_class():
    for former_path, current_path in MOVED_CLASSES.items():
        module, _, name = former_path.rpartition(".")
        cls = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert cls is resolve_name(current_path)
        assert f"{cls.__module__}.{cls.__name__}" == current_path


def test_moved_classes_resolve_after_a_plain_import():
    subprocess.run([sys.executable, "-c", MOVES_SCRIPT], check=True)


@migrate_attributes(width="embedding_dim")
@dataclass(frozen=True)
class FrozenRecord:
    embedding_dim: int = 0


@migrate_attributes(width="embedding_dim")
class InheritsSetState(nn.Module):
    pass


@migrate_attributes(width="embedding_dim")
class DefinesSetState:
    def __setstate__(self, state):
        self.embedding_dim = state["embedding_dim"]


@pytest.mark.parametrize("cls", [FrozenRecord, InheritsSetState, DefinesSetState])
def test_former_attribute_is_renamed(cls):
    instance = cls()
    vars(instance).pop("embedding_dim", None)
    vars(instance)["width"] = 8
    loaded = pickle.loads(pickle.dumps(instance))
    assert loaded.embedding_dim == 8
    assert not hasattr(loaded, "width")
