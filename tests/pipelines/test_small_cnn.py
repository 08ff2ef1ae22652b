import re

import pytest
import torch
from torch.utils.data import TensorDataset

import torchml
from torchml.cli import main

pytestmark = pytest.mark.usefixtures("skip_figures")


@pytest.fixture
def small_digits(monkeypatch):
    """Three batches to train on, and 100 test images."""
    data = torchml.datasets.digits()
    small = type(data)(TensorDataset(*data.train[:384]), TensorDataset(*data.test[:100]))
    monkeypatch.setattr("torchml.pipelines.small_cnn.digits", lambda: small)


def parse_scores(text):
    matches = re.findall(r"^(3-NN accuracy|MAP@R) +([\d.]+)% +([\d.]+)%$", text, re.MULTILINE)
    return {name: (float(before), float(after)) for name, before, after in matches}


def test_default_run_learns_digits(capsys):
    main(["run"])
    scores = parse_scores(capsys.readouterr().out)
    assert scores["3-NN accuracy"][0] < 97 < scores["3-NN accuracy"][1]
    assert scores["MAP@R"][0] < 60 < 90 < scores["MAP@R"][1]
    loaded_scores = torchml.training.validate(
        torchml.load("runs/digits-1"), torchml.datasets.digits().test
    )
    assert 100 * loaded_scores["map_at_r"] == pytest.approx(scores["MAP@R"][1], abs=0.1)
    assert torchml.load("runs/digits-1")[0].out_features is None
    main(["export", "runs/digits-1", "--format=pt2"])
    exported, images = torch.export.load("runs/digits-1/model.pt2").module(), torch.rand(3, 1, 8, 8)
    torch.testing.assert_close(exported(images), torchml.load("runs/digits-1")(images))


@pytest.mark.usefixtures("small_digits")
def test_flags_override_a_config_and_runs_are_reproducible(tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text("model: {rank: 8}\nloss: {name: rgml}\ntrain: {epochs: 50, lr: 1e-3}")
    outputs = []
    for _ in range(2):
        main(["run", str(config), "--train.epochs", "1", "--loss.options.likelihood", "tyler"])
        outputs.append(capsys.readouterr())
    assert "RGMLLoss" in outputs[0].out
    assert "3/3" in outputs[0].err
    assert outputs[0].out == outputs[1].out.replace("digits-2", "digits-1")


@pytest.mark.usefixtures("small_digits")
def test_stopped_run_with_a_linear_layer_resumes(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(torchml.training.SmallCNN, "features", lambda *_: 0)
        patch.setattr("torchml.pipelines.small_cnn.fit_head", interrupt)
        with pytest.raises(SystemExit):
            main(["run", "--train.epochs=1"])
    main(["run", "runs/digits-1", "--device=cpu"])
    assert torchml.load("runs/digits-1")[0].out_features == 64
    with pytest.raises(SystemExit, match="no device 'abacus'"):
        main(["run", "--device=abacus"])
