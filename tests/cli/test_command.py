import re

import pytest
import yaml

from torchml.cli import main


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_shipped_configs_are_valid(repository, capsys):
    configs = list(repository.glob("configs/*.yaml"))
    assert configs
    for config in configs:
        with pytest.raises(SystemExit, match="0"):
            main(["run", str(config), "--print_config"])
        resolved = yaml.safe_load(capsys.readouterr().out)
        assert config.stem.startswith((resolved["data"]["name"], resolved["job"]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {epoch: 3}", r"train\.epoch'.*Did you mean train\.epochs"),
        ("train: {epochs: -3}", "epochs"),
        ("loss: {options: {marign: 1}}", "no option 'marign'.*margin"),
        ("loss: {options: {margin: wide}}", "margin"),
        ("loss: {name: rgml, options: {likelihood: cauchy}}", "cauchy"),
        ("model: {rank: 100}", r"model\.rank=100"),
    ],
)
def test_invalid_config_error_names_the_key(text, message, tmp_path, capsys):
    config = tmp_path / "run.yaml"
    config.write_text(text)
    with pytest.raises(SystemExit) as raised:
        main(["run", str(config)])
    assert re.fullmatch(f"error: .*{message}.*", raised.value.code)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "t.csv --data.holdout_by=classes",
        "t.csv --train.epochs=3",
        "t.csv --model.backbone=resnet50",
        "t.npz --data.decimal=,",
        "photos --data.label=kind",
        "photos --data.test=photos --data.holdout=0.5",
        "t.csv --data.class_level=2",
        "photos --train.batch_size=64",
        "photos --model.width=32",
        "photos --data.holdout_classes=[a,b] --data.holdout=0.5",
        "photos --data.holdout=0 --data.holdout_by=classes",
        "--model.unfreeze=1",
        "--data.root=elsewhere",
        "--table1.repeats=2",
        "--job=table1 --out=run",
        "--job=subspace --subspace.features=resnet18",
    ],
)
def test_unused_option_raises(arguments, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("t.csv", "t.npz"):
        (tmp_path / name).touch()
    key = arguments.rpartition("--")[2].partition("=")[0]
    with pytest.raises(SystemExit, match=f"^error: {key} would do nothing"):
        main(["run", *arguments.split()])
