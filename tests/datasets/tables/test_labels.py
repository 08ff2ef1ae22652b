"""The identity of labels, groups and categories within one table and across files."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

import torchml
from torchml.datasets import Columns, read_tables
from torchml.datasets.tables.classic import add_label_noise
from torchml.estimators import TableModel

COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.fixture
def write_table(tmp_path):
    """Write 12 distinct rows, with each given column's values repeated to that length."""
    rng = np.random.default_rng(0)

    def write(name="train.csv", **columns):
        frame = pd.DataFrame({"mass": rng.normal(size=12).round(4)})
        for column, values in ({"label": ["p", "q"]} | columns).items():
            frame[column] = pd.array(values * (12 // len(values)))
        suffix = name.rpartition(".")[2].replace("xlsx", "excel")
        getattr(frame, f"to_{suffix}")(tmp_path / name, index=False)
        return tmp_path / name

    return write


@pytest.mark.parametrize("test_name", ["test.csv", "test.parquet", "test.xlsx"])
@pytest.mark.parametrize(
    ("train_groups", "test_groups"),
    [
        (["001", "002", "X3"], ["001"]),
        (["001", "002", "X3"], [1]),
        ([1, 2, 3], ["001", "X9"]),
        (["1.00", "2", "X3"], [1.0]),
        ([COMPOSED, "b", "c"], [DECOMPOSED]),
    ],
)
def test_test_groups_are_excluded_in_any_spelling(
    train_groups, test_groups, test_name, write_table
):
    test = write_table(test_name, patient=test_groups)
    split = read_tables(write_table(patient=train_groups), group="Patient", test=test)
    assert split.train.ids.tolist() == [3, 4, 6, 7, 9, 10, 12, 13]


@pytest.mark.parametrize("name", ["train.csv", "train.parquet"])
def test_long_integers_stay_distinct_beside_missing_values(name, write_table):
    values = [2**60, 2**60 + 1]
    train = read_tables(write_table(name, site=values, label=[*values, None]), group="site").train
    assert set(train.groups) == set(train.labels) == set(map(str, values))


def test_integer_valued_parquet_floats_are_integer_labels(tmp_path):
    frame = pd.DataFrame({"mass": [0.5, 1.5, 2.5] * 2, "label": [1.0, 2.0, np.nan] * 2})
    frame.to_parquet(path := tmp_path / "train.parquet")
    assert read_tables(path).train.labels.tolist() == ["1", "2"] * 2


def test_missing_test_group_column_is_reported(write_table):
    messages, test = [], write_table("test.csv")
    read_tables(write_table(site=[1, 2, 3]), group="site", test=test, report=messages.append)
    assert "no `group` column" in messages[-1]


@pytest.mark.parametrize("marker", ["-100", "-100.0", "-100.00", "−100", f"{-100:.18e}"])
def test_unlabeled_rows_are_dropped_from_every_split(marker, write_table):
    test = write_table("test.csv", label=["p", marker])
    split = read_tables(write_table(label=["p", "q", marker]), test=test)
    assert split.train.labels.tolist() == ["p", "q"] * 4
    assert split.test.labels.tolist() == ["p"] * 6
    with pytest.raises(ValueError, match="only the label -100"):
        read_tables(write_table(label=[marker]))


def test_unlabeled_marker_is_missing_in_each_npz_label_column(tmp_path):
    labels = np.array([[0, 5], [1, -100], [-100, 6], [-100, -100]] * 3)
    np.savez(tmp_path / "data.npz", X=np.eye(12), y=labels)
    split = read_tables(tmp_path / "data.npz")
    assert split.train.labels.tolist() == ["[0, 5]", "[1, null]", "[null, 6]"] * 3


def test_label_spellings_are_merged_unless_case_is_a_code(write_table):
    labels = [COMPOSED, COMPOSED, DECOMPOSED, "CAFÉ", "7", "7", "7.0", "007"]
    codes = ["AaBb", "aabb", "AABB", "aabb"]
    expected = [COMPOSED] * 4 + ["7"] * 3 + ["007", *codes]
    assert read_tables(write_table(label=labels + codes)).train.labels.tolist() == expected


def test_other_files_use_the_known_label_spelling(write_table):
    split = read_tables(
        write_table(label=["007", COMPOSED, "Gentoo", "Aa"]),
        gallery=write_table("gallery.csv", label=["007", "012"]),
        test=write_table("test.csv", label=["7", DECOMPOSED, "GENTOO", "aa", "12", "13"]),
    )
    assert split.test.labels[:6].tolist() == ["007", COMPOSED, "Gentoo", "aa", "012", "13"]


def test_each_of_several_label_columns_uses_the_known_spelling(write_table):
    train = write_table(label=["Rock", "Jazz"], mood=["01", "02", None])
    test = write_table("test.csv", label=["ROCK", "jazz"], mood=["1", None])
    split = read_tables(train, label=["label", "mood"], test=test)
    assert split.test.labels[:2].tolist() == ['["Rock", "01"]', '["Jazz", null]']


@pytest.mark.parametrize(
    ("train_values", "new_values", "expected"),
    [
        (["AA", "Aa", "aa"], ["aa", "AA", "aA"], [2, 0, -1]),
        (["Male", "Other"], ["Male", "male"], [0, -1]),
        ([COMPOSED, DECOMPOSED, "tea"], [DECOMPOSED, COMPOSED, "tea"], [0, 0, 1]),
        (["007", "8", "x"], [7, 8.0, None], [0, 1, -1]),
        (["FALSE", "TRUE", "unsure"], [True, False], [1, 0]),
        ([False, True], ["TRUE", "false"], [1, 0]),
    ],
)
def test_saved_model_matches_categories_by_identity(
    train_values, new_values, expected, write_table, tmp_path
):
    columns = read_tables(write_table(kind=train_values)).columns
    torchml.save(TableModel(columns, None), tmp_path / "model")
    frame = pd.DataFrame({"mass": 0, "kind": new_values})
    one_hot = torchml.load(tmp_path / "model").transform(frame, print)[:, 1:]
    assert np.where(one_hot.any(1), one_hot.argmax(1), -1).tolist() == expected


def test_case_folded_categories_match_any_case():
    encoded = Columns({}, {"kind": ["aa", "b"]}).encode(pd.DataFrame({"kind": ["AA", " B"]}), print)
    assert encoded.tolist() == [[1, 0], [0, 1]]


def test_label_noise_skips_unlabeled_samples():
    labels = np.array([0, 1, -100] * 20)
    noisy_labels = add_label_noise(labels, 0.5, seed=0)
    np.testing.assert_array_equal(noisy_labels == -100, labels == -100)
    assert (noisy_labels != labels).sum() == 20
