"""Trials as labs save them."""

import subprocess
import sys
import zipfile
from itertools import permutations

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats

import ticircuits as tic

COLUMNS = {"subject": "id", "first": "left", "second": "right", "choice": "picked"}


@pytest.fixture
def rows():
    random, made = np.random.default_rng(0), []
    for subject in ("s1", "s2", "s3"):
        for left, right in [*permutations(range(1, 6), 2)] * 3:
            pick = min if random.random() < 0.7 else max
            made.append((subject, left, right, pick(left, right), random.random()))
    return pd.DataFrame(made, columns=["id", "left", "right", "picked", "seconds"])


def profile(source, **options):
    return tic.read_trials(source, **COLUMNS | options).by_pair().accuracy.to_dict()


def test_the_tables_equal_plain_pandas(rows):
    rows = rows.drop(index=range(0, 40, 3))  # so that cells differ in size
    trials = tic.read_trials(rows, rt="seconds", **COLUMNS)
    high, low = rows[["left", "right"]].min(axis=1), rows[["left", "right"]].max(axis=1)
    right = rows.picked == high
    adjacent = right[low - high == 1].groupby(rows.id).mean()
    row = trials.by_group().loc["adjacent"]
    assert row.accuracy == pytest.approx(adjacent.mean())
    assert (row.subjects, row.trials) == (3, (low - high == 1).sum())
    times = rows.seconds[right & (low - high == 1)].groupby(rows.id).median()
    assert row.rt == pytest.approx(times.mean())
    assert row.rt_high == pytest.approx(stats.ttest_1samp(times, 0).confidence_interval().high)
    expected = right.groupby([rows.id, low - high]).mean().unstack()
    assert np.allclose(trials.by_subject("distance"), expected)
    assert np.allclose(trials.by_distance().accuracy, expected.mean())
    cells = right.groupby([rows.id, high, low]).mean().unstack(["id"]).mean(axis=1)
    assert trials.effects().value["terminal"] == pytest.approx(
        cells[1, 3] + cells[3, 5] - 2 * cells[2, 4]
    )
    first_ten = right[low - high == 1][rows.groupby("id").cumcount() < 10].groupby(rows.id).mean()
    assert trials.learning_curve(block=10).accuracy[10, "adjacent"] == pytest.approx(
        first_ten.mean()
    )


SAVED = {
    "semicolons": lambda t: t.to_csv(sep=";", decimal=",", index=False, float_format="%.1f"),
    "floats": lambda t: t.astype({"left": float}).to_csv(sep=";", decimal=",", index=False),
    "tabs and a mark": lambda t: "\ufeff" + t.to_csv(sep="\t", index=False, lineterminator="\r\n"),
    "title": lambda t: "Study 4, exported today\n\n" + t.to_csv(index=False),
    "empty rows": lambda t: t.to_csv(index=False).replace("\n", "\n,,,,\n\n"),
    "spaces and case": lambda t: t.to_csv(index=False).upper().replace(",", " , "),
    "two files joined": lambda t: t[:50].to_csv(index=False) + t[50:].to_csv(index=False),
    "joined in another order": lambda t: (
        t[:50].to_csv(index=False) + t.iloc[50:, ::-1].to_csv(index=False)
    ),
    "a separator after each row": lambda t: (
        t.to_csv(index=False).replace("\ns", ",\ns", 9).replace("seconds,", "seconds")
    ),
    "HTML": lambda t: t.assign(page='<p style="a:1;b:2;c:3;d:4;e:5;f:6">\n</p>').to_csv(
        index=False
    ),
    "a space before each quote": lambda t: t.to_csv(index=False, quoting=1).replace(",", ", "),
    "R's row names": lambda t: t.to_csv(sep=" ", index_label=False),
    "aligned": lambda t: t.to_string(index=False),
    "commas in a name": lambda t: t.assign(**{"a, b, c, d, e, f, g": 1}).to_csv(sep="\t"),
    "short rows": lambda t: t.assign(note="").to_csv(index=False).replace(",\n", "\n", 50),
    "letters": lambda t: t.replace(dict(enumerate("aBcDe", 1))).to_csv(index=False),
}


@pytest.mark.parametrize("form", SAVED)
def test_text_files(rows, tmp_path, form):
    (tmp_path / "trials.CSV").write_bytes(SAVED[form](rows).encode())
    assert profile(tmp_path / "trials.CSV") == profile(rows)


def test_excel_with_a_title_and_another_sheet(rows, tmp_path):
    with pd.ExcelWriter(tmp_path / "lab.xlsx") as book:
        pd.DataFrame({"notes": ["pilot"]}).to_excel(book, sheet_name="Notes")
        rows.to_excel(book, sheet_name="Data", startrow=3, startcol=1, index=False)
    assert profile(tmp_path / "lab.xlsx") == profile(rows)
    with pd.ExcelWriter(tmp_path / "lab.xlsx", mode="a") as book:
        rows[:9].to_excel(book, sheet_name="Copy")
    with pytest.raises(tic.InputError, match="Choose with sheet="):
        profile(tmp_path / "lab.xlsx")
    assert profile(tmp_path / "lab.xlsx", sheet="Data") == profile(rows)


def test_a_file_for_each_subject_among_stray_files(rows, tmp_path):
    for subject, part in rows.groupby("id"):
        part.drop(columns="id").to_csv(tmp_path / f"{subject}.csv", index=False)
    (tmp_path / "ages.csv").write_text("id,age\ns1,30\n")
    (tmp_path / "~$open.xlsx").write_bytes(b"\0")
    (tmp_path / "readme.txt").write_bytes(b"caf\xe9")
    trials = tic.read_trials(tmp_path, **COLUMNS | {"subject": None})
    assert (trials.subjects, len(trials.skipped_files)) == (("s1", "s2", "s3"), 2)  # not the lock
    assert trials.by_pair().accuracy.to_dict() == profile(rows)


def test_jspsych_rows_that_are_not_trials(rows, tmp_path):
    screens = ["id,left,right,picked"]
    for number, row in enumerate(rows.itertuples()):
        early = number % 3 == 0  # a fast answer lands on the stimulus's row
        screens += [
            f"{row.id},null,null,space",
            f"{row.id},{row.left},{row.right},{row.picked if early else 'null'}",
            f"{row.id},,NaN,{'null' if early else row.picked}",
        ]
    (tmp_path / "js.csv").write_text("\n".join([*screens, "s3,1,2,null"]))
    trials = tic.read_trials(tmp_path / "js.csv", **COLUMNS)
    assert trials.by_pair().accuracy.to_dict() == profile(rows)
    assert trials.counts == {
        "rows": 541, "scored": 180, "missed": 1, "outside_where": 0, "not_trials": 360
    }  # fmt: skip


def test_a_button_on_a_break_does_not_answer_a_timed_out_trial(rows):
    trials = rows.assign(button=(rows.picked == rows.right).astype(float), screen="choice")
    trials.loc[[0, 10], "button"] = np.nan
    breaks = trials[::10][["id"]].assign(button=0, screen="break")
    screens = pd.concat([trials, breaks]).sort_index(kind="stable")
    options = {"choice": "button", "sides": [0, 1]}
    with pytest.raises(tic.InputError, match="row 1: this screen has no items"):
        profile(screens, **options)
    assert profile(screens, **options, is_trial="screen != 'break'") == profile(rows.drop([0, 10]))
    summary = tic.read_trials(screens, **COLUMNS | options, is_trial="True").summary
    assert "Answers taken from a later screen: 2." in summary


@pytest.mark.parametrize("step", [1, -1])
def test_screens_that_repeat_the_items_are_not_errors(rows, step):
    choices = rows.assign(ok=rows.picked == rows[["left", "right"]].min(axis=1), zone="keys")
    parts = [choices.assign(ok=False, zone="fixation"), choices][::step]
    screens = pd.concat(parts).sort_index(kind="stable")
    with pytest.raises(tic.InputError, match="another screen of a trial"):
        profile(screens, choice=None, correct="ok")
    assert profile(screens, choice=None, correct="ok", is_trial="zone == 'keys'") == profile(rows)


@pytest.mark.parametrize("spelling", ["%I:%M %p", "%I:%M:%S%p", "%H:%M:%S.%f"])
def test_times_of_day_order_trials_across_noon(rows, spelling):
    times = pd.date_range("2024-01-01 11:30", periods=len(rows), freq="min")
    shuffled = rows.assign(time=times.strftime(spelling)).sample(frac=1, random_state=0)
    table = tic.read_trials(shuffled, **COLUMNS, order="time").table
    assert table.sort_values("subject", kind="stable").seconds.tolist() == rows.seconds.tolist()


@pytest.mark.parametrize("name", ["accuracy", "trials", "margin_low", "code", "items", "paired"])
def test_a_column_of_any_name_splits_the_tables(rows, name):
    half = np.arange(len(rows)) // 20 % 2
    trials = tic.read_trials(rows.assign(**{name: half, "half": half}), **COLUMNS)
    for table in (trials.by_pair, trials.by_group, trials.effects, trials.contrast):
        found, expected = (table(by=by).reset_index().to_numpy() for by in (name, "half"))
        assert found.tolist() == expected.tolist()


def test_a_plot_of_a_curve_or_a_contrast_shows_accuracy_and_not_counts(rows):
    trials = tic.read_trials(rows.assign(half=rows.index // 20 % 2), **COLUMNS, rt="seconds")
    for table in (trials.learning_curve(), trials.contrast("half")):
        figure = tic.viz.plot(table)
        assert figure.layout.yaxis.title.text == "Accuracy"
        assert max(np.nanmax(np.array(trace.y, float)) for trace in figure.data) <= 1


def test_long_ids_and_impossible_times_change_no_number(rows, tmp_path):
    cohorts = [f"1234567890123456789{number % 2}" for number in range(len(rows))]
    rows.assign(cohort=cohorts, seconds=[np.inf, 2] * 90).to_csv(tmp_path / "t.csv", index=False)
    trials = tic.read_trials(tmp_path / "t.csv", **COLUMNS, rt="seconds", missed="False")
    assert list(trials.by_group("cohort").index.unique("cohort")) == cohorts[:2]
    assert set(trials.by_group().rt) == {2}
    assert "Scored trials without a reaction time: 90." in trials.summary


def test_other_ways_to_say_the_same(rows):
    expected, names = profile(rows), dict(enumerate(["owl", "cat", "red fox", "bee", "ant"], 1))
    right = rows.picked == rows[["left", "right"]].min(axis=1)
    assert profile(rows.replace(names), ranking=[n.title() for n in names.values()]) == expected
    assert profile(rows.replace({n: 6 - n for n in names}), ranking=range(5, 0, -1)) == expected
    assert profile(rows.assign(ok=right), choice=None, correct="ok") == expected
    assert (
        profile(rows.assign(left=rows.left.astype(str) + "|" + rows.right.astype(str)), second=None)
        == expected
    )
    summary = right.groupby([rows.id, rows.left, rows.right]).agg(["mean", "size"])
    assert profile(summary, choice=None, correct="mean", count="size") == pytest.approx(expected)


def test_where_and_missing_cells_are_counted(rows):
    practice = pd.DataFrame({"id": "s1", "left": [6], "right": 7, "picked": 6, "Phase": "Practice"})
    is_gap = (rows.id == "s2") & (rows.left * rows.right == 8)
    table = pd.concat([practice, rows[~is_gap].assign(Phase="Test")])
    trials = tic.read_trials(table, where="phase == 'test' and seconds >= 0", **COLUMNS)
    assert (len(trials.ranking), trials.counts["outside_where"]) == (5, 1)
    assert trials.missing_cells().to_numpy().tolist() == [["s2", "BD"]]
    assert "subject by pair: 1." in trials.summary


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("s1,1,3,1,", "s1,1,3,4,", {}, r"t\.csv, row \d+: picked is '4', not one of its two items"),
        ("s1,1,2,", "s1,1,,", {}, "row 2: .* not two different items"),
        ("s1,1,2,", ",1,2,", {}, "row 2: the column 'id' is empty"),
        ("s1,1,3,", "s1,1,3,1,1,", {}, r"more cells than the header|Expected 6 fields"),
        ("seconds", "LEFT", {}, "2 columns are called 'left'"),
        ("s1,1,2,", "s1,1,9,", {}, "they have gaps"),
        ("s1,1,2,", "s1,1,x,", {}, "with ranking"),
        ("", "", {"choice": "pickd"}, "Unknown column 'pickd'. Did you mean 'picked'"),
        ("", "", {"where": "second > 0"}, "Did you mean 'seconds'"),
        ("", "", {"where": "seconds > 9"}, "No row is a trial"),
        ("", "", {"ranking": "1,2,3,4"}, "not both in the ranking"),
        ("", "", {"choice": None, "correct": "picked"}, "not true, false or a number from 0 to 1"),
    ],
)
def test_what_is_wrong_is_named(rows, tmp_path, old, new, options, message):
    (tmp_path / "t.csv").write_text(rows.to_csv(index=False).replace(old, new, 1))
    with pytest.raises(tic.InputError, match=message):
        profile(tmp_path / "t.csv", **options)


@pytest.mark.parametrize("ids", [(20240314001, 20240314002, 20240314003), ("1.1", "1.10", "11")])
def test_ids_that_are_nearly_one_number_stay_apart(rows, ids):
    renamed = rows.assign(id=rows.id.map(dict(zip(("s1", "s2", "s3"), ids, strict=True))))
    assert list(tic.read_trials(renamed, **COLUMNS).subjects) == list(map(str, ids))


def test_an_accent_counts_once_however_it_is_stored(rows):
    names = ["\u00e9lan", "fox", "gnu", "hen", "owl"]
    stored = dict(enumerate(["e\u0301lan", *names[1:]], 1))
    named = rows.assign(**{name: rows[name].map(stored) for name in ("left", "right", "picked")})
    assert profile(named, ranking=names) == profile(rows)


@pytest.mark.parametrize("large", ["1,200", "1.200", "1,000"])
def test_a_thousands_separator_is_not_taken_for_a_decimal_mark(rows, large):
    rows = rows.assign(n=np.where(rows.index == 5, large, "400"))
    for options in ({"count": "n"}, {"where": "n > 250"}):
        with pytest.raises(tic.InputError, match=f"row 5: n is '{large}'.*thousands"):
            profile(rows, **options)
    seconds = rows.assign(n=np.where(rows.index % 2, large, "0,400"))
    assert profile(seconds, where="n > 0.5") == profile(rows[1::2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_needs_no_name(rows, tmp_path, encoding):
    rows.replace("s1", "Zoë").to_csv(tmp_path / "t.txt", sep="\t", index=False, encoding=encoding)
    assert tic.read_trials(tmp_path / "t.txt", **COLUMNS).subjects == ("Zoë", "s2", "s3")


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1252", "Zoë"), ("cp1250", "Dvořák"), ("cp932", "やまだ"), ("utf-16-le", "Ann")],
)
def test_another_encoding_is_refused_until_it_is_named(rows, tmp_path, encoding, name):
    rows[:60].assign(id=name).to_csv(tmp_path / "1.csv", index=False, encoding=encoding)
    rows[60:].assign(id="José").to_csv(tmp_path / "2.csv", index=False, encoding="utf-8-sig")
    with pytest.raises(tic.InputError, match=r"1\.csv: it is in another encoding"):
        tic.read_trials(tmp_path, **COLUMNS)
    assert tic.read_trials(tmp_path, **COLUMNS, encoding=encoding).subjects == (name, "José")
    with pytest.raises(tic.InputError, match="unknown encoding"):
        tic.read_trials(tmp_path, **COLUMNS, encoding="russian")


def test_a_code_page_does_not_garble_a_file_in_utf8(rows, tmp_path):
    rows.assign(id="Zoë").to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(tic.InputError, match="in another encoding"):
        profile(tmp_path, encoding="cp1252")


@pytest.mark.parametrize("notes", [{5: '"oops'}, {5: '"a', 90: '"b'}, {5: '"', 6: '"'}])
@pytest.mark.parametrize("place", [0, 2, 5])
def test_stray_quotation_marks_swallow_no_rows(rows, tmp_path, notes, place):
    rows.insert(place, "note", pd.Series(notes))
    rows.to_csv(tmp_path / "t.csv", index=False, quoting=3, quotechar="'")
    with pytest.raises(tic.InputError, match=r"row 7 has .*a stray quotation mark"):
        profile(tmp_path / "t.csv")


def test_a_gap_between_spaces_shifts_no_cells(rows, tmp_path):
    rows.assign(id=rows.id.mask(rows.index == 3)).to_csv(tmp_path / "t.txt", sep=" ", index=False)
    with pytest.raises(tic.InputError, match="row 5 has fewer cells"):
        profile(tmp_path / "t.txt")


def test_none_and_na_are_names(rows, tmp_path):
    items = ["none", "Na", "K", "Ca", "Mg"]
    named = rows.replace(dict(enumerate(items, 1))).replace({"s1": "NA", "s2": "None"})
    named["dose"] = named.id.map({"NA": "none", "None": "10", "s3": "20"})
    named = named[named.left.isin(items[2:]) | named.right.isin(items[2:])]
    named.to_csv(tmp_path / "t.csv", index=False)
    trials = tic.read_trials(tmp_path / "t.csv", **COLUMNS, ranking=items)
    assert trials.subjects == ("NA", "None", "s3")
    assert trials.by_pair().accuracy.to_dict() == profile(rows.loc[named.index])
    assert list(trials.by_group("dose").index.unique("dose")) == ["10", "20", "none"]


@pytest.mark.parametrize("error", ["#REF!", "#N/A"])
@pytest.mark.parametrize(("suffix", "save"), [("xlsx", "to_excel"), ("csv", "to_csv")])
def test_a_spreadsheets_error_is_no_missed_trial(rows, tmp_path, error, suffix, save):
    path = tmp_path / f"t.{suffix}"
    getattr(rows.assign(unused=error), save)(path)
    assert profile(path) == profile(rows)
    for column, message in (("picked", f"picked is '{error}'"), ("id", "holds no name")):
        broken = rows.astype(object)
        broken.loc[3, column] = error
        getattr(broken, save)(path)
        with pytest.raises(tic.InputError, match=f"row 5: .*{message}"):
            profile(path)


def test_an_error_in_libreoffices_format(tmp_path):
    cell = '<table:table-cell office:value-type="string"{}><text:p>{}</text:p></table:table-cell>'
    error = cell.format(' office:string-value="" calcext:value-type="error"', "#REF!")
    header = "".join(cell.format("", name) for name in COLUMNS.values())
    trial = "".join(cell.format("", text) for text in ("s1", "1", "2")) + error
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in (header, trial))
    with zipfile.ZipFile(tmp_path / "t.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr("content.xml", f'<table:table table:name="Data">{table}</table:table>')
    with pytest.raises(tic.InputError, match="row 2: picked is '#REF!'"):
        profile(tmp_path / "t.ods", ranking="1,2,3")


@pytest.mark.parametrize(
    ("name", "subject", "save"),
    [
        ("s2 (1).csv", None, lambda rows, path: rows[60:120].to_csv(path, index=False)),
        ("s2.xlsx", None, lambda rows, path: rows[60:120].to_excel(path)),
        ("so far.csv", "id", lambda rows, path: rows[60:90].to_csv(path, sep=";", decimal=",")),
        ("merged.csv", "id", lambda rows, path: rows[60:].to_csv(path)),
    ],
)
def test_trials_held_twice_are_refused_by_their_files(rows, tmp_path, name, subject, save):
    for own, part in rows.groupby("id"):
        part.to_csv(tmp_path / f"{own}.csv", index=False)
    save(rows, tmp_path / name)
    with pytest.raises(tic.InputError, match="hold the same trials") as refusal:
        profile(tmp_path, subject=subject)
    assert name in str(refusal.value)
    assert "s2.csv" in str(refusal.value)


def test_subjects_who_answer_alike_are_no_copies(rows, tmp_path):
    for late in (0, 1):
        rows.assign(seconds=rows.seconds + late).to_csv(tmp_path / f"{late}.csv")
    assert tic.read_trials(tmp_path, **COLUMNS).counts["scored"] == 2 * len(rows)


@pytest.mark.parametrize(
    "spelling",
    ["%Y-%m-%dT%H:%M:%S.%fZ", "%d/%m/%Y %H:%M", "%b %d, %Y %I:%M %p", "%Y-%m-%d_%Hh%M.%S.%f"],
)
def test_time_stamps_order_trials(rows, spelling):
    times = pd.date_range("2024-01-30 11:30", periods=len(rows), freq="37min")
    shuffled = rows.assign(time=times.strftime(spelling)).sample(frac=1, random_state=0)
    table = tic.read_trials(shuffled, **COLUMNS, order="time").table
    assert table.sort_values("subject", kind="stable").seconds.tolist() == rows.seconds.tolist()


def test_a_report_takes_by_and_a_comparison_names_its_feedback(rows, tmp_path):
    rows["age"] = np.where(rows.id == "s1", "young", "old")
    rows["test"] = rows.index % 60 >= 20
    trials = tic.read_trials(rows, **COLUMNS, where="test", feedback="not test")
    comparison = tic.compare(trials, "chance")
    page = tic.report(comparison, tmp_path / "t.html", by="age").read_text()
    assert "young − old" in page
    for text in (page, repr(comparison)):
        assert "feedback: 0 of the 120 scored trials, and 60 of the 60 others" in text
    with pytest.raises(tic.InputError, match="by splits the tables of trials"):
        tic.report("icl", tmp_path / "run.html", by="age")


def test_merged_cells_formulas_and_damage_in_a_workbook(rows, tmp_path):
    path = tmp_path / "lab.xlsx"
    rows.reset_index().set_index(["id", "index"]).to_excel(path)  # which merges each id's cells
    assert profile(path) == profile(rows)
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut:
        for name in whole.namelist():
            content = whole.read(name)
            cut.writestr(name, content[: len(content) // 2] if "sheet1" in name else content)
    with pytest.raises(tic.InputError, match=r"Cannot read .*cut\.xlsx"):
        profile(tmp_path / "cut.xlsx")
    book = openpyxl.load_workbook(path)
    book.active["E3"] = "=C3"
    book.save(path)
    with pytest.raises(tic.InputError, match="formula in E3 has no stored value"):
        profile(path)


def test_reading_imports_no_torch():
    program = "import sys, ticircuits as tic; tic.read_trials; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
