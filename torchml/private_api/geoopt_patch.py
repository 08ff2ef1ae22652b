"""Run geoopt without TorchScript.

geoopt 0.5.1 calls `torch.jit.script`, which torch 2.16 does not have: on import, and when it builds
a matrix function. Its functions are plain torch, so they run unchanged. The patch is an import
hook, so it also applies when a pickle imports geoopt, and `import torchml` need not load torch.
"""

import sys
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


class _GeooptImporter(SourceFileLoader):
    """A finder for `sys.meta_path`, and the loader that it returns."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "geoopt" else None
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        from unittest.mock import patch

        without_torchscript = patch("torch.jit.script", lambda function: function, create=True)
        without_torchscript(super().exec_module)(module)
        batch_linalg = module.linalg.batch_linalg
        batch_linalg._sym_funcm_impl = cache(without_torchscript(batch_linalg._sym_funcm_impl))


def install_geoopt_patch() -> None:
    """Patch geoopt when it is first imported."""
    sys.meta_path.insert(0, _GeooptImporter)
