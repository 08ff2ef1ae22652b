from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from torchml.datasets import read_tables


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 3)).round(2), columns=["a", "b", "c"])
    table.loc[4, "a"] = np.nan
    return table.assign(shade=rng.choice(["red", "blue"], 30), label=np.arange(30) % 3)


def assert_matches_csv(path, frame):
    frame.to_csv(clean := path.with_name("clean.csv"), index=False)
    actual, expected = read_tables(path), read_tables(clean)
    assert actual.columns.medians == expected.columns.medians
    np.testing.assert_array_equal(actual.train.rows, expected.train.rows)
    np.testing.assert_array_equal(actual.train.labels, expected.train.labels)
    return actual


@pytest.mark.parametrize("name", ["t.csv.gz", "t.zip", "t.csv.xz", "t.parquet", "t.xlsx"])
def test_other_formats_match_csv(name, frame, tmp_path):
    write = {"t.parquet": frame.to_parquet, "t.xlsx": frame.to_excel}.get(name, frame.to_csv)
    write(path := tmp_path / name, index=False)
    assert_matches_csv(path, frame)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"{name} cannot be read"):
        read_tables(path)


def test_zip_ignores_macos_metadata(frame, tmp_path):
    with ZipFile(path := tmp_path / "t.zip", "w") as archive:
        archive.mkdir("data")
        archive.writestr("data/t.csv", frame.to_csv(index=False))
        archive.writestr("__MACOSX/data/._t.csv", "\0\5")
    assert_matches_csv(path, frame)


def test_group_may_be_ignored_but_not_be_the_label(frame, tmp_path):
    frame.to_csv(path := tmp_path / "t.csv", index=False)
    assert set(read_tables(path, group="shade", ignore=["Shade"]).train.groups) == {"red", "blue"}
    with pytest.raises(ValueError, match="'label' holds the labels"):
        read_tables(path, group="label")


@pytest.mark.parametrize("mark", [".", ","])
def test_workbook_with_title_footer_and_text_numbers(mark, frame, tmp_path):
    book = Workbook()
    book.active.append(["Notes", "by the lab"])
    sheet = book.create_sheet("Data")
    for row in ([], [None, "Survey, 2024"], [], [None, *frame]):
        sheet.append(row)
    for index, (a, b, *rest) in enumerate(frame.itertuples(index=False)):
        cell = str(b).replace(".", mark) if index % 2 else b
        sheet.append([None, None if np.isnan(a) else a, cell, *rest])
        if index == 10:
            sheet.append([])
    sheet.append([None, "Source: our own"])
    book.save(path := tmp_path / "t.xlsx")
    assert assert_matches_csv(path, frame).train.ids[[0, -1]].tolist() == [5, 35]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match=r"several sheets .*'Data', 'Data Copy'"):
        read_tables(path)


def test_constant_or_malformed_target_raises(frame, tmp_path):
    frame.assign(label=2.5).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(ValueError, match="'label' is constant"):
        read_tables(path)
    frame.assign(label=[*np.linspace(1, 2, 29), "12 kg"]).to_csv(path, index=False)
    with pytest.raises(ValueError, match="row 31 has '12 kg'"):
        read_tables(path)


@pytest.mark.parametrize("state", ["hidden", "veryHidden", "visible"])
def test_longer_sheet_is_never_preferred(state, frame, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as writer:
        frame[:7].to_excel(writer, sheet_name="current", index=False)
        frame.to_excel(writer, sheet_name="archive", index=False)
        pd.DataFrame({"key": ["author", "year"], "value": ["lab", 2024]}).to_excel(
            writer, sheet_name="about", index=False
        )
        writer.book["archive"].sheet_state = state
    if state == "visible":
        with pytest.raises(ValueError, match=r"several sheets .*'current', 'archive'\. Hide"):
            read_tables(path)
    else:
        assert_matches_csv(path, frame[:7])
