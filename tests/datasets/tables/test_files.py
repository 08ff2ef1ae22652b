import io

import numpy as np
import pandas as pd
import pytest

from torchml.datasets.tables.columns import Columns
from torchml.datasets.tables.formats import Table

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "length": RNG.uniform(1, 9, 40).round(2),
        "mass": RNG.integers(900, 4000, 40),
        "site": RNG.choice(["north, high", "süd"], 40),
        "label": RNG.choice(["a", "b"], 40),
    }
)
TABLE.loc[3, "length"] = np.nan
CLEAN = TABLE.to_csv(index=False)


def write_with_thousands(separator, decimal, thousands):
    table = TABLE.assign(mass=TABLE["mass"].map(lambda n: f"{n:,}".replace(",", thousands)))
    return table.to_csv(index=False, sep=separator, decimal=decimal).encode()


VARIANTS = {
    "semicolons": TABLE.to_csv(index=False, sep=";").encode(),
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=",").encode(),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=",").encode(),
    "German thousands": write_with_thousands(";", ",", "."),
    "English thousands": write_with_thousands(",", ".", ","),
    "tabs in UTF-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "empty rows": ("\n" + CLEAN.replace("\n", "\n\n,,,\n", 5) + "\n\n").encode(),
    "a title": f"Birds, as measured\n\n{CLEAN}".encode(),
    "a title with three parts": f"Birds, 2026, final\n{CLEAN}".encode(),
    "a padded title": f"Birds,,,\n,,,\n{CLEAN}".encode(),
    "a full title": f"Made,2026-01-01,version,2\n{CLEAN}".encode(),
    "a footer": f"{CLEAN}\nMeasured in spring\nSource: Palmer, 2009\n".encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "spaces": CLEAN.replace(",a\n", ", a \n").replace(",label", ", label ").encode(),
    "question marks": TABLE.to_csv(index=False, na_rep="?").encode(),
}


@pytest.fixture
def read_content(tmp_path):
    def read_bytes(content, name="table.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Table.read(tmp_path / name, **options).frame

    return read_bytes


@pytest.mark.parametrize("variant", VARIANTS)
def test_formatting_variant_reads_as_clean_file(variant, read_content):
    actual = read_content(VARIANTS[variant]).reset_index(drop=True)
    pd.testing.assert_frame_equal(actual, TABLE, check_dtype=False)


@pytest.mark.parametrize("values", [[1.5, 2.5, 4], ["a/0.png", "a/b c.png"]])
def test_single_column_is_read(values, tmp_path):
    frame = pd.DataFrame({"x": values})
    frame.to_csv(tmp_path / "t.csv", index=False)
    frame.to_excel(tmp_path / "t.xlsx", index=False)
    for name in ("t.csv", "t.xlsx"):
        assert Table.read(tmp_path / name).frame.to_dict("list") == {"x": values}


def test_row_numbers_match_spreadsheet(read_content):
    assert read_content("Title\n\nx,label\n1,a\n\n2,b\n").index.tolist() == [4, 6]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.partition("\n")[2], "row 1 holds values"),
        (CLEAN + "1,2,x,a,5\n", "row 42 has 5 cells but the header has 4"),
        (CLEAN + "1,2,x,a\n" * 300 + "1,x,a\n1,2,x,a\n", "row 342 has 3 cells"),
        (CLEAN + '1,2,"x,a\n1,2,"x",a\n', "quote from about row 42"),
        ("a,39.1,181\nb,36,170\nb,42,199\n", "row 1 holds values"),
        ("x\tlabel\n" + "950\ta\n" * 300 + "3.750\tb\n", "3.750 may separate"),
        ("x;label\n1,234;a\n5,678;b\n", "1,234 may separate decimals or thousands"),
        ("x,label\n", "no rows"),
        ("", "no columns"),
        ("x label\n1 a\n2 b\n", "no columns"),
        ("2\n1\n3\n", "row 1 holds values"),
        (b"PK\x03\x04" + bytes(range(256)) * 9, "not a text table"),
    ],
)
def test_malformed_or_ambiguous_file_raises_with_cause(content, message, read_content):
    with pytest.raises(ValueError, match=message):
        read_content(content)


def test_explicit_decimal_mark_resolves_ambiguity(read_content):
    content = "x;label\n1,234;a\n5,678;b\n"
    assert [read_content(content, decimal=mark)["x"].iloc[0] for mark in ",."] == [1.234, 1234]
    assert read_content(content, default_decimal=",")["x"].iloc[0] == 1.234


@pytest.mark.parametrize("cell", ["12 kg", "twelve", "1,5", "inf"])
def test_malformed_number_raises_with_row_number(cell, read_content):
    frame = read_content(CLEAN + f'"{cell}",1,süd,a\n')
    with pytest.raises(ValueError, match="'length' holds numbers, but row 42"):
        Columns.chosen(frame, [], print).encode(frame, print)


def test_excluded_and_imputed_columns_are_reported(read_content):
    extra = TABLE.assign(birdId=RNG.integers(99, size=40), note=[f"seen by {n}" for n in range(40)])
    frame, messages = (
        read_content(extra.assign(day="01.02.2020").set_index(extra.index * 7).to_csv()).drop(
            columns="label"
        ),
        [],
    )
    columns = Columns.chosen(frame, [], messages.append)
    rows = columns.encode(frame[frame.columns[::-1]].rename(columns=str.upper), messages.append)
    expected = TABLE[["length", "mass"]].fillna(TABLE["length"].median())
    np.testing.assert_array_equal(rows, expected.join(pd.get_dummies(TABLE["site"])).astype(float))
    for name in ("Unnamed: 0", "birdId", "note", "day", "site", "length"):
        assert sum(repr(name) in message for message in messages) == 1
    assert "birdId" in Columns.chosen(frame, ["birdId"], print).medians


def test_npz_is_read_without_pickle(read_content):
    def serialize_npz(**arrays):
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    frame = read_content(
        serialize_npz(Features=np.eye(3, dtype="uint8"), labels=["a", "b", "a"]), "x.NPZ"
    )
    assert frame.iloc[1].tolist() == [0, 1, 0, "b"]
    with pytest.raises(ValueError, match="plain arrays"):
        read_content(serialize_npz(X=np.eye(2), y=np.array([{}, {}])), "x.npz")
    with pytest.raises(ValueError, match=r"It has pixels"):
        read_content(serialize_npz(pixels=np.eye(2)), "x.npz")


def test_numeric_header_and_unnamed_index_are_accepted(read_content):
    assert list(read_content("label,4000,3998\na,0.1,0.2\nb,0.3,0.1\n")) == [
        "label",
        "4000",
        "3998",
    ]
    assert list(read_content("0,1,label\n0.1,0.9,a\n-1,2,b\n")) == ["0", "1", "label"]
    assert list(read_content('"x"\t"y"\n"1"\t2\t3\n"2"\t4\t5\n')) == ["Unnamed: 0", "x", "y"]


def test_only_used_columns_must_be_unique_and_numeric(read_content):
    columns = Columns({"x": 2.0, "z": 5.0}, {})
    assert columns.encode(read_content("note,X,note,z\na,?,b,1\n"), print).tolist() == [[2, 1]]
    with pytest.raises(ValueError, match="several columns are named 'x'"):
        columns.encode(read_content("x,x,z\n1,2,3\n"), print)
    with pytest.raises(ValueError, match="'x' holds numbers"):
        columns.encode(pd.DataFrame({"x": pd.to_datetime(["2020-01-01"]), "z": 1}), print)
    with pytest.raises(ValueError, match="row 32 has '12 kg'"):
        Columns.chosen(read_content("legs,z\n" + "2,1\n4,1\n" * 15 + "12 kg,1\n"), [], print)


@pytest.mark.parametrize(
    ("code_page", "words"),
    [
        ("cp1250", "Łódź Kraków Gdańsk Wrocław"),
        ("cp1250", "červená žlutá modrá"),
        ("cp1250", "Győr Pécs szőlő"),
        ("cp1252", "crème pêche forêt"),
        ("cp1252", "año niño Málaga"),
        ("cp1252", "blå rød grøn"),
    ],
)
def test_code_page_is_detected_among_many_numbers(code_page, words, tmp_path):
    labels = words.split() * 50
    text = "x,label\n" + "".join(f"{index / 7},{label}\n" for index, label in enumerate(labels))
    for encoding in (code_page, "utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        assert Table.read(tmp_path / "t.csv").frame["label"].tolist() == labels
