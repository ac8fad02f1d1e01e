"""A condition picks the rows that it says."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ticircuits as tic

ROWS = pd.DataFrame(
    {
        "n": range(6),
        "id": ["01", "01", "02", "02", "10", "10"],
        "block": ["Warm up", "Warm up", "1", "1.0", "2", "10"],
        "told": ["TRUE", "false", "yes", "0", "", "1"],
        "key_resp.rt": ["0,5", "None", "1,25", "", "2", "NaN"],
        "Test Day": ["30/01/2024", "31 Jan 2024", *["01/02/2024 09:00"] * 2, "02/02/2024", ""],
        "either": ["01/02/2024"] * 6,
        "tag": [None, "a&b", "A", "a", None, "b"],
    }
).assign(pair="AB", ok=1)


def picked(condition):
    trials = tic.read_trials(ROWS, first="pair", correct="ok", ranking="A,B,C", where=condition)
    return "".join(map(str, trials.table.n[trials.table.scored]))


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("id != '02'", "0145"),
        ("ID == 2", "23"),
        ("id not in ['01', 10]", "23"),
        ("id.isin(['10'])", "45"),
        ("block != 'warm up'", "2345"),
        ("block == 1", "23"),
        ("block != 'warm up' & block > 1", "45"),
        ("told", "025"),
        ("told == false", "13"),
        ("~told & n < 4", "13"),
        ("key_resp.rt.isna()", "135"),
        ("`key_resp.rt` > 1", "24"),
        ("key_resp.rt == 1.25 OR n == 0", "02"),
        ("`test day` >= '2024-02-01'", "234"),
        ("'2024-02-01' >= test_day", "0123"),
        ("test_day == '2024-02-01'", "23"),
        ("tag.notna()", "1235"),
        ("tag == ''", "04"),
        ("tag == “a&b”", "1"),
        ("tag.str.startswith('A')", "123"),
        ("1 < n <= 3", "23"),
        ("n.between(4, 9)", "45"),
        ("abs(n - 3) % 2 == 1", "024"),
        ("n > -1 and n == id", "12"),
    ],
)
def test_a_condition_means_what_it_says(condition, rows):
    assert picked(condition) == rows


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("id != '03'", "No cell of id has '03'. It has '01', '02', '10'"),
        ("id in [1, 7]", "No cell of id has 7"),
        ("block > 1", "row 0: block is 'Warm up', not a number"),
        ("block", "not true or false"),
        ("either > '2024-01-15'", "either way round"),
        ("either > '9 March 2024'", "'9 March 2024' is neither a number nor a date such as"),
        ("block == warmup", "Text goes in quotes"),
        ("n = 1", "Cannot use where"),
        ("n + 1", "not understood"),
        ("n.mean() > 1", "not understood"),
    ],
)
def test_a_condition_that_is_unclear_is_refused(condition, message):
    with pytest.raises(tic.InputError, match=message):
        picked(condition)


COMPARISONS = st.builds(
    "n {} {}".format, st.sampled_from(["<", "<=", "==", "!=", ">"]), st.integers(0, 5)
)
CONDITIONS = st.recursive(
    COMPARISONS,
    lambda inner: (
        st.builds("{} {} {}".format, inner, st.sampled_from(["and", "or", "&", "|"]), inner)
        | st.builds("~({})".format, inner)
    ),
    max_leaves=5,
)


@given(CONDITIONS)
@settings(max_examples=25, derandomize=True, deadline=None)
def test_on_numbers_it_agrees_with_pandas(condition):
    condition = f"({condition}) or n == 0"
    assert picked(condition) == "".join(map(str, ROWS.query(condition).n))


@pytest.mark.parametrize(
    ("cell", "where", "message"),
    [("none", "drug.notna()", "may be a name"), ("#REF!", "drug == 'lsd'", "error of the spread")],
)
def test_an_unclear_cell_is_not_dropped_by_a_condition(cell, where, message):
    rows = pd.DataFrame({"a": [1, 2], "b": [2, 3], "ok": 1, "drug": ["lsd", cell]})
    with pytest.raises(tic.InputError, match=message):
        tic.read_trials(rows, first="a", second="b", correct="ok", where=where)
