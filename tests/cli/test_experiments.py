import re
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from torchml.cli import main
from torchml.datasets.tables import classic as tables


def test_table1_is_near_the_published_errors_and_overwrites_no_file(repository, tmp_path, capsys):
    plot = tmp_path / "errors.png"
    plot.write_text("existing")
    options = ["--table1.tables", "[wine]", "--table1.repeats", "5", "--table1.plot", str(plot)]
    main(["run", str(repository / "configs/table1.yaml"), *options])
    cells = np.array(re.findall(r"([\d.]+) \( *([\d.]+)\)", capsys.readouterr().out), dtype=float)
    assert cells.shape == (8 * 4, 2)
    assert np.abs(cells[:, 0] - cells[:, 1]).mean() < 2
    assert plot.read_text() == "existing"
    assert (tmp_path / "errors-2.png").read_bytes().startswith(b"\x89PNG")


def test_vehicle_is_downloaded_or_the_error_names_the_option(tmp_path, monkeypatch):
    frame = pd.DataFrame({"length": [1, 2], "Class": pd.Categorical(["van", "bus"])})
    monkeypatch.setattr(tables, "fetch_openml", lambda **_: SimpleNamespace(frame=frame))
    assert [array.tolist() for array in tables.load_classic_table("vehicle", tmp_path)] == [
        [[1], [2]],
        [1, 0],
    ]

    def raise_url_error(**_):
        raise URLError("offline")

    monkeypatch.setattr(tables, "fetch_openml", raise_url_error)
    with pytest.raises(SystemExit, match=r"cannot read .*vehicle\.csv.*--data\.root"):
        main(["run", "--job", "table1", "--data.root", str(tmp_path)])


@pytest.mark.parametrize(("rate", "count"), [(0, 0), (0.05, 4), (0.1, 7), (1, 70)])
def test_add_label_noise_changes_the_exact_fraction(rate, count):
    labels = np.array(list("abcdefg") * 10)
    assert (tables.add_label_noise(labels, rate, 0) != labels).sum() == count


@pytest.mark.parametrize("config", ["subspace_iris", "subspace_caltech3"])
def test_subspace_scores_every_method_and_plots(config, repository, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for index in range(48):
        directory = tmp_path / f"data/caltech101/class{index % 4}"
        directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(40, size=(9, 12, 3), dtype=np.uint8) + np.uint8(60 * (index % 4))
        Image.fromarray(pixels).save(directory / f"{index}.png")
    main(["run", str(repository / f"configs/{config}.yaml"), "--subspace.repeats", "1"])
    output = capsys.readouterr().out
    scores = dict(re.findall(r"^(\S.*?) +([01]\.\d{3})", output, re.MULTILINE))
    assert "of 3 classes" in output
    assert len(scores) == 8
    assert float(scores["SharedSubspaceLMNN"]) > 0.9
    assert {path.name for path in tmp_path.glob("*.png")} == {"task_views.png", "task_weights.png"}
