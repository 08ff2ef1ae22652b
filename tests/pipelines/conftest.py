import pytest

from torchml import plot


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def skip_figures(monkeypatch):
    """Plotting takes half of a small run's time."""
    for name in set(plot.__all__) - {"doubtful_images"}:
        monkeypatch.setattr(plot, name, lambda *_, **__: None)
    for module in "pipelines.network_run", "pipelines.table", "cli.finished_run":
        monkeypatch.setattr(f"torchml.{module}.write_figure", lambda *_: None)


@pytest.fixture
def image_options(tiny_weights):
    """The flags of a quick run on images."""
    network = ["--model.backbone=test_resnet", f"--model.weights={tiny_weights}"]
    return [*network, "--model.image_size=32", "--data.cache=cache"]
