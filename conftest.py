"""Lets a docstring's example assume the three imports that a reader's script starts with."""

import numpy as np
import pytest
import torch

import torchml

# `--doctest-modules` imports every module. These run a program or patch torch on import.
collect_ignore = ["torchml/__main__.py", "tests/devices/checks.py", "tests/devices/simulated.py"]


@pytest.fixture(autouse=True)
def _prepare_doctest(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(np=np, torch=torch, torchml=torchml)
        torch.manual_seed(0)
