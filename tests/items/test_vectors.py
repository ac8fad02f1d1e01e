"""Vectors in CSV files."""

import numpy as np
import pandas as pd
import pytest

import ticircuits as tic

MATRIX = np.random.default_rng(0).normal(size=(30, 6)).astype("float32").astype(float)
TABLE = pd.DataFrame(MATRIX, [f"word {n}" for n in range(30)], list("abcdef"))


def load(path):
    return tic.load_stimuli(path, progress=False)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"header": False},
        {"index": False},
        {"index": False, "header": False},
        {"sep": ";", "decimal": ","},
        {"sep": "\t", "lineterminator": "\r\n\r\n"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("title", "encoding"), [("", "utf-16"), ("My words\n\n", "utf-8-sig")])
def test_csv_as_people_save_it(tmp_path, options, title, encoding):
    (tmp_path / "v.csv").write_bytes((title + TABLE.to_csv(**options)).encode(encoding))
    loaded = load(tmp_path / "v.csv")
    assert loaded.digest == load(MATRIX).digest
    if options.get("index", True):
        assert loaded.features[loaded.names.index("word 3")].tolist() == pytest.approx(MATRIX[3])


def test_numbers_are_labels_only_beside_an_empty_corner(tmp_path):
    path, numbered = tmp_path / "v.csv", pd.DataFrame(MATRIX)
    numbered.to_csv(path)
    assert load(path).digest == load(MATRIX).digest
    numbered.to_csv(path, index=False)
    with pytest.raises(tic.InputError, match="first row has whole numbers"):
        load(path)
    TABLE.set_axis(range(100, 400, 10)).to_csv(path, index_label="id")
    with pytest.raises(tic.InputError, match="first column has whole numbers"):
        load(path)
    np.savetxt(path, np.eye(30), fmt="%d", delimiter=",")
    assert load(path).digest == load(np.eye(30)).digest


def test_a_cell_that_is_no_number_is_named(tmp_path):
    (tmp_path / "v.csv").write_text("name,a,b\ncat,1,2\n\ndog,3,n/a\n")
    with pytest.raises(tic.InputError, match="row 4, column 3 is 'n/a'"):
        load(tmp_path / "v.csv")


def test_a_row_of_totals_is_not_an_item(tmp_path):
    pd.concat([TABLE, TABLE.sum().to_frame("Total").T]).to_csv(tmp_path / "v.csv")
    with pytest.raises(tic.InputError, match="row 32 is the total"):
        load(tmp_path / "v.csv")


def test_a_dataframes_saved_index_is_no_feature(tmp_path):
    for table in (TABLE, pd.DataFrame(MATRIX)):
        table.to_csv(tmp_path / "v.csv")
        assert load(pd.read_csv(tmp_path / "v.csv")).digest == load(MATRIX).digest
    with pytest.raises(tic.InputError, match="first column has whole numbers"):
        load(pd.DataFrame(MATRIX).reset_index())


def test_stray_quotation_marks_swallow_no_items(tmp_path):
    text = TABLE.to_csv().replace("word 3,", '"a,').replace("word 7,", '"b,')
    (tmp_path / "v.csv").write_text(text)
    with pytest.raises(tic.InputError, match="row 5 has a stray quotation mark"):
        load(tmp_path / "v.csv")
