"""Rankings, training, answers and order: what a design means for the tables."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import ticircuits as tic

PAIRS = list(combinations(range(1, 6), 2))
ADJACENT = [(n, n + 1) for n in range(1, 5)]


def table(rows, columns="id a b pick"):
    return pd.DataFrame(rows, columns=columns.split())


def read(rows, **options):
    answer = {"choice": "pick"} if "pick" in rows else {"correct": "ok"}
    return tic.read_trials(rows, subject="id", first="a", second="b", **answer, **options)


def test_items_keep_their_own_letters():
    probes = table([(1, "B", "D", "B"), (1, "C", "E", "E")])
    with pytest.raises(tic.InputError, match="ends are not known"):
        read(probes)
    pairs = read(probes, ranking="A,B,C,D,E,F").by_pair()
    assert pairs.accuracy.to_dict() == {"BD": 1, "CE": 0}
    assert set(pairs.group) == {"inner"}
    backwards = read(probes, ranking="E,D,C,B,A").by_pair()
    assert backwards.accuracy.to_dict() == {"EC": 1, "DB": 0}
    assert backwards["items"]["DB"] == "D > B"


def test_lists_of_different_lengths_stay_apart():
    seven = [(2, a, b, b if (a, b) == (3, 5) else a) for a, b in combinations(range(1, 8), 2)]
    rows = table([(1, a, b, a) for a, b in PAIRS] + seven)
    with pytest.raises(tic.InputError, match="ends at item 5, and others at item 7"):
        read(rows)
    trials = read(rows, ranking_by="id")
    assert trials.by_pair().xs("CE", level="pair").group.to_dict() == {
        5: "one_terminal",
        7: "inner",
    }
    assert trials.by_group().accuracy[7, "inner"] == pytest.approx(5 / 6)
    assert trials.effects().value[5, "distance"] == pytest.approx(0)
    assert trials.missing_cells().empty


def test_a_ranking_that_the_trials_contradict_must_be_given():
    rows = table([(s, a, b, (a, b)[s]) for s in (0, 1) for a, b in PAIRS * 4])
    with pytest.raises(tic.InputError, match="0 of 40 trials for the subject '1'"):
        read(rows)
    assert read(rows, ranking=range(1, 6)).by_group().accuracy["inner"] == 0.5
    both_ways = {0: range(1, 6), "01": "5,4,3,2,1"}
    assert read(rows, ranking=both_ways).by_group().accuracy["inner"] == 1
    with pytest.raises(tic.InputError, match="no entry for '1'"):
        read(rows, ranking={0: range(1, 6)})

    chain = [(1, a, b, 1, 0) for a, b in [(3, 1), (1, 5), (5, 2), (2, 4)] * 2]
    shuffled = table([*chain, (1, 1, 2, 1, 1)], "id a b ok test")
    with pytest.raises(tic.InputError, match="form a chain in another order"):
        read(shuffled, where="test")
    assert list(read(shuffled, where="test", ranking="3,1,5,2,4").by_group().index) == ["inner"]


def test_a_pair_is_inner_only_until_it_is_taught():
    training = [(1, a, b, 1, 0) for a, b in [*ADJACENT, (2, 4)]]
    untaught = [(2, a, b, 1, 0) for a, b in ADJACENT]
    rows = table([*training, *untaught, (1, 2, 4, 1, 1), (2, 2, 4, 0, 1)], "id a b ok test")
    for options in ({}, {"feedback": "not test"}):
        trials = read(rows, where="test", **options)
        assert trials.by_group().accuracy.to_dict() == {"shown": 1, "inner": 0}
        assert trials.by_pair().group["BD"] == "shown"
    assert read(rows, feedback="True").by_group().trials[["shown", "inner"]].tolist() == [1, 2]


def test_linked_lists_have_a_models_groups():
    rows = table([(1, a, b, a) for a, b in combinations(range(1, 9), 2)])
    task = tic.preset("icl", paradigm="linked_lists", n_items=8).task.build()
    groups = {task.name(pair): task.group(pair) for pair in combinations(range(8), 2)}
    assert read(rows, link="de").by_pair().group.to_dict() == groups
    with pytest.raises(tic.InputError, match="Unknown link 'BD'"):
        read(rows, link="BD")


def test_keys_time_outs_and_other_screens():
    rows = table(
        [
            (1, 1, 2, "f", 400, "choice", "Young"),
            (1, 1, 2, "space", None, "feedback", "Young"),
            (1, 3, 2, "F", 500, "choice", "young"),
            (1, 3, 2, "j", 600, "choice", "young"),
            (1, 2, 3, "-1", None, "choice", "young"),
            (2, 2, 3, "-1", None, "choice", "old"),
        ],
        "id a b pick ms screen Group",
    )
    options = {"sides": "f,j", "is_trial": "screen == 'choice'", "rt": "ms"}
    with pytest.raises(tic.InputError, match="give missed"):
        read(rows, **options)
    trials = read(rows, missed="pick == -1", **options)
    assert [trials.counts[name] for name in ("scored", "missed", "not_trials")] == [3, 2, 1]
    assert trials.subjects == ("1",) == tuple(trials.by_subject().index)
    row = trials.by_group(by="group").loc["Young", "adjacent"]
    assert (row.accuracy, row.rt) == (pytest.approx(2 / 3), 500)
    assert trials.table.Group.iloc[0] == "Young"
    sides = table([(1, 1, 2, "a"), (1, 3, 2, "B"), (1, 1, 3, "b")])
    assert read(sides).table.correct.tolist() == [1, 1, 0]


def test_an_error_without_a_reaction_time_may_be_a_time_out():
    rows = table([(1, 1, 2, 1, 0.4), (1, 2, 3, 0, None)], "id a b ok rt")
    with pytest.raises(tic.InputError, match="may be a time-out"):
        read(rows, rt="rt")
    assert read(rows, rt="rt", missed="rt.isna()").by_group().accuracy.item() == 1
    assert read(rows, rt="rt", missed="False").by_group().accuracy.item() == 0.5


def test_days_are_put_in_order(tmp_path):
    days = [(1, a, b, day > 9, day, n) for day in range(1, 13) for n, (a, b) in enumerate(ADJACENT)]
    rows = table(days, "id a b ok day n")
    rows = rows.assign(
        name="Day " + rows.day.astype(str), date=(rows.day + 5).map("{}/1/2024".format)
    )
    for day, part in rows.groupby("day"):
        part.to_csv(tmp_path / f"day{day}.csv", index=False)
    (tmp_path / ".trash/old").mkdir(parents=True)
    rows.to_csv(tmp_path / ".trash/old/day1.csv")
    shuffled = rows.sample(frac=1, random_state=0)
    for trials in (
        tic.read_trials(tmp_path, subject="id", first="a", second="b", correct="ok"),
        *(read(shuffled, order=[column, "n"]) for column in ("day", "name", "date")),
    ):
        assert trials.learning_curve(block=4).accuracy.tolist() == [0] * 9 + [1] * 3
    with pytest.raises(tic.InputError, match="same place in the order"):
        read(rows, order="n")
    with pytest.raises(tic.InputError, match="no order of its own"):
        read(rows.assign(phase=np.where(rows.ok, "test", "train")), order="phase")


def test_excluded_subjects_are_in_no_table():
    trials = read(table([(s, a, b, s) for s in (0, 1) for a, b in PAIRS], "id a b ok"), where="id")
    assert set(trials.learning_curve().accuracy) == {1}
    assert set(trials.table.subject) == {"1"}


def test_the_direction_is_checked_on_far_pairs_too():
    far = table([(1, a, b, b) for a, b in PAIRS * 4 if b - a > 1])
    with pytest.raises(tic.InputError, match="may not be the higher"):
        read(far)


def test_a_session_that_is_left_out_adds_no_items():
    days = [(1, a - day, b - day, 1, day) for day in (0, 1) for a, b in PAIRS]
    trials = read(table(days, "id a b ok day"), where="day == 0", session="day")
    assert trials.ranking == tuple("12345")
