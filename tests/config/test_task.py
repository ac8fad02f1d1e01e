from itertools import combinations, permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits.config import Task


def task_for(**changes):
    return tic.preset("icl", **changes).task.build()


def names(task, group):
    return {task.name(sorted(pair)) for pair in task.select(group)}


def test_the_four_groups():
    task = task_for()
    assert len(task.pairs) == 42
    assert names(task, "adjacent") == {"AB", "BC", "CD", "DE", "EF", "FG"}
    assert names(task, "inner") == {"BD", "CE", "DF", "BE", "CF", "BF"}
    assert names(task, "one_terminal") == {"AC", "AD", "AE", "AF", "BG", "CG", "DG", "EG"}
    assert names(task, "both_terminal") == {"AG"}


@given(st.sets(st.sampled_from(list(combinations(range(5), 2))), min_size=1))
def test_a_pair_is_determined_when_every_consistent_order_agrees(links):
    task = Task(5, tuple(links))
    ranks = [r for r in permutations(range(5)) if all(r[high] < r[low] for high, low in links)]
    for first, second in task.pairs:
        votes = {1 if rank[first] < rank[second] else -1 for rank in ranks}
        assert task.answer((first, second)) == (votes.pop() if len(votes) == 1 else 0)


def test_a_ring_determines_only_its_links():
    task = task_for(paradigm="ring", n_items=5)
    assert task.answer((4, 0)) == 1
    assert names(task, "undetermined") == {"AC", "AD", "BD", "BE", "CE"}


def test_one_link_determines_all_pairs_across_two_lists():
    apart, linked = (task_for(paradigm=p, n_items=6) for p in ("two_lists", "linked_lists"))
    assert names(apart, "undetermined") == {a + b for a in "ABC" for b in "DEF"}
    assert names(linked, "link") == {"CD"}
    assert all(linked.answer(pair) for pair in linked.pairs)


def test_an_exception_leaves_only_its_loop_open():
    task = task_for(paradigm="exception")
    assert (task.answer((4, 2)), task.group((2, 4)), task.answer((1, 5))) == (1, "exception", 1)
    assert names(task_for(relations="AB,BC,CD,DE,EB", n_items=5), "undetermined") == {"BD", "CE"}


def test_longer_shown_distances_leave_the_test_groups():
    assert names(task_for(max_distance=2), "inner") == {"BE", "CF", "BF"}


def test_unknown_pairs():
    with pytest.raises(tic.InputError, match="no pairs called 'AZ'"):
        task_for().select("AZ")
