"""A test is read against what training asked: its lengths, and its pairs."""

import numpy as np
import pytest
from helpers import quick, untrained

import ticircuits as tic
from ticircuits import viz

OTHER_LENGTHS = [
    {"n_items": 5},
    {"paradigm": "ring"},
    {"paradigm": "exception"},
    {"paradigm": "two_lists"},
    {"both_orders": False},
    {"max_distance": 2},
]


@pytest.mark.parametrize("changes", OTHER_LENGTHS, ids=str)
def test_an_untrained_length_is_refused_unless_it_is_asked_for(icl, changes):
    for ask in (icl.episodes, lambda count, **options: tic.evaluate(icl, count, **options).outputs):
        with pytest.raises(tic.InputError, match=r"only on 12\. .*train_sizes.*extrapolate=True"):
            ask(2, **changes)
        assert len(ask(2, extrapolate=True, **changes)) == 2


@pytest.mark.parametrize("changes", OTHER_LENGTHS, ids=str)
def test_an_irrelevant_context_keeps_its_trained_length(changes):
    run = tic.load("iwl", device="cpu")
    assert run.episodes(2, **changes).tokens.shape[1] == 25
    assert tic.evaluate(run, 8, **changes).by_pair().accuracy[["AB", "BC", "ED"]].min() == 1


def test_fine_tuning_on_a_link_starts_from_what_was_learned(tmp_path):
    options = {"n_items": 8, "records": 1, "checkpoints": 1, "progress": False}
    apart = tic.train("iwl", paradigm="two_lists", steps=120, **options)
    linking = {"paradigm": "linked_lists", "link_only": True, "steps": 2}
    tic.train("iwl", start=apart, out=tmp_path, **linking, **options)
    before = tic.evaluate(tic.load(tmp_path).at_step(0), 8)
    assert np.allclose(before.by_pair().output["BC"], tic.evaluate(apart, 8).by_pair().output["BC"])
    assert before.by_group().accuracy["adjacent"] == 1
    groups = before.by_pair().group[["BD", "CF", "AF", "DE"]].tolist()
    assert groups == ["inner", "between_inner", "between_terminal", "link"]


def test_lengths_accumulate_through_fine_tuning(tmp_path):
    first = quick(train_sizes="4,5")
    tic.train("icl", start=first, n_items=9, steps=2, records=1, out=tmp_path, progress=False)
    assert tic.load(tmp_path).experience.lengths == (6, 8, 12, 16)


def test_a_pair_trained_into_the_weights_is_never_called_inner():
    run = untrained("iwl", max_distance=2, n_positions=45)
    table = tic.evaluate(run, 2, max_distance=1).by_pair()
    assert table.group[["BD", "BE"]].tolist() == ["shown", "inner"]
    assert table.trained[["BD", "BE"]].tolist() == ["yes", "no"]
    assert set(run.episodes(6, "inner", max_distance=1).signed_distances.abs().tolist()) == {3, 4}


def test_tables_and_plots_say_when_inner_pairs_were_trained():
    evaluation = tic.evaluate(untrained("icl-far"), 2)
    assert evaluation.by_group().trained["inner"] == "on other items"
    assert "inner<br>(trained)" in [trace.name for trace in viz.plot(evaluation.by_pair()).data]
    assert "trained" not in tic.evaluate(untrained(), 2).by_group()
