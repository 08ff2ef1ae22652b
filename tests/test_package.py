import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import timm
import torch
from torchvision.models.resnet import BasicBlock, ResNet

import torchml

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
PAGES = [page for page in MANUAL if "```python" in page.read_text()]


def create_small_resnet():
    """Return a ResNet with ResNet-18's 512 features, which trains several times faster."""
    model = ResNet(BasicBlock, [1, 1, 1, 1])
    model.layer3, model.layer4 = torch.nn.Identity(), torch.nn.Conv2d(128, 512, 1)
    return model


def read_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [("torchml.nn", {"sklearn", "pandas", "matplotlib", "accelerate"}), ("torchml.cli", {"torch"})],
)
def test_import_is_lazy_and_raises_no_warning(module, forbidden):
    command = [sys.executable, "-W", "error", "-c", f"import sys, {module}; print(*sys.modules)"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert module in loaded
    assert not forbidden & set(loaded)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_code_runs(page, photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "photos")
    # Random weights replace the download.
    create_model = timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, **options: create_model(name, **options | {"pretrained": False}),
    )
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    exec("\n".join(blocks), {})


def test_docs_python_blocks_use_the_tested_fence():
    for page in MANUAL:
        fences = re.findall(r"```(py.*)", page.read_text(), re.IGNORECASE)
        # The API reference shows the docstrings' examples, which run as doctests.
        assert set(fences) <= {"pycon" if page.name == "api.md" else "python"}, page.name


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_improves_its_score(script, capsys, monkeypatch):
    # Digits replaces the download.
    monkeypatch.setattr(torchml.datasets, "fashion_mnist", lambda *_: torchml.datasets.digits())
    monkeypatch.setattr("torchvision.models.resnet18", create_small_resnet)
    runpy.run_path(str(script), run_name="__main__")
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out)[-2:])
    assert after > before + 20


def test_api_reference_renders_docstring_sections():
    render_docstring = runpy.run_path(str(ROOT / "docs/build_api.py"))["render_docstring"]
    docstring = (
        "Summary.\n\nArgs:\n    x, *y: Of shape\n        (n,).\n\n"
        "Returns:\n    One value\n    per sample.\n\n"
        "Examples:\n    >>> for x in [1]:\n    ...     x\n    1"
    )
    assert render_docstring(docstring) == (
        "Summary.\n\n*Args*\n\n- `x, *y`: Of shape (n,).\n\n*Returns*\n\nOne value\nper sample.\n\n"
        "*Examples*\n\n```pycon\n>>> for x in [1]:\n...     x\n1\n```"
    )


def test_api_reference_is_current():
    page = runpy.run_path(str(ROOT / "docs/build_api.py"))["render_page"]()
    assert "`fit_head(features, labels=None, out_features=None, *, pairs=None" in page
    assert page == (ROOT / "docs/api.md").read_text(), "run python docs/build_api.py"


def test_changelog_starts_with_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == version


def test_docs_links_resolve():
    broken_links = []
    for page in MANUAL:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in read_anchors(target)):
                broken_links.append(f"{page.name}: {name}#{anchor}")
    assert not broken_links
