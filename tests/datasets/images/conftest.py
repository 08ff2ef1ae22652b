import shutil
from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def frame(photos, tmp_path, monkeypatch):
    """Copy `photos` to set/images in a new working directory, and list them relative to set/."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(photos, "set/images")
    records = [
        (path.relative_to("set").as_posix(), path.parent.name, int(path.stem))
        for path in sorted(Path("set").glob("images/*/*.png"))
    ]
    return pd.DataFrame(records, columns=["path", "label", "shot"])
