"""What counts as trained is what the batches of training's steps asked."""

import pytest
import torch
from helpers import quick

import ticircuits as tic
from ticircuits.tasks import SAMPLERS
from ticircuits.training import loop


def trained(run, **options):
    """The pairs, winner first, by whether training asked them."""
    evaluation, pairs = tic.evaluate(run, 1, **options), {}
    for pair, state in zip(evaluation.task.pairs, evaluation.trained, strict=True):
        if pair[0] < pair[1]:
            pairs.setdefault(state, []).append(evaluation.task.name(pair))
    return pairs


def asking(*pairs, source, plain=False):
    def sampler(world, n_contexts, generator):
        batch = world.pose(world.pair_tensor(pairs).expand(n_contexts, -1, -1), generator, source)
        if plain:
            return tic.Batch(batch.examples, batch.labels, batch.queries, batch.targets)
        return batch

    return sampler


def test_blocks_are_trained_from_the_step_that_reaches_them(tmp_path):
    quick("iwl", block_steps=2, checkpoints=[0, 2, 3], out=tmp_path / "run")
    run = tic.load(tmp_path / "run", device="cpu")
    assert trained(run)["yes"] == ["AB", "BC", "CD"]
    so_far = [trained(run.at_step(step)).get("yes") for step in (0, 2, 3)]
    assert so_far == [None, ["AB"], ["AB", "BC"]]
    assert trained(tic.load(run.at_step(2).save(tmp_path / "early").folder))["yes"] == ["AB"]
    groups = tic.evaluate(run, 1).by_pair().group
    assert groups[["AC", "BD", "DF"]].tolist() == ["one_terminal"] * 2 + ["between_terminal"]

    linking = {"paradigm": "linked_lists", "link_only": True, "n_items": 8}
    tuned = tic.train("iwl", start=run.at_step(2), steps=1, records=1, progress=False, **linking)
    assert trained(tuned)["yes"] == ["AB", "DE"]
    assert trained(tuned.at_step(0))["yes"] == ["AB"]


@pytest.mark.parametrize("plain", [False, True])
def test_a_users_sampler_asks_about_the_fixed_items(plain):
    line = [(item, item + 1) for item in range(6)]
    run = quick("iwl", sampler=asking(*line, (3, 1), source="weights", plain=plain))
    assert run.experience.in_weights == tuple(sorted([*line, (1, 3)]))
    assert tic.evaluate(run, 1).by_pair().group[["BD", "CE"]].tolist() == ["shown", "inner"]
    assert run.history.shown.notna().tolist() == [False, True, True]


def test_a_users_sampler_asks_about_new_items():
    run = quick(sampler=asking((0, 5), source="context"))
    tuned = tic.train("icl", start=run, steps=1, records=1, progress=False)
    assert list(trained(run)) == ["unknown"]
    assert list(trained(tuned)) == ["on other items", "unknown"]
    assert set(tic.evaluate(run, 1).by_group().trained) == {"unknown"}


@pytest.mark.parametrize("source", ["weights", "agree", "conflict"])
def test_a_model_without_trained_items_is_not_asked_about_them(icl, source):
    with pytest.raises(tic.InputError, match="has none that are known"):
        tic.evaluate(icl, 1, source=source)


def test_after_reversal_learning_the_later_order_gives_the_groups():
    options = {"steps": 1, "records": 1, "progress": False}
    run = tic.train("iwl", start=quick("iwl"), relations="CA,AB,BD,DE,EG,GF", **options)
    assert tic.evaluate(run, 1).by_pair().group[["AD", "CF"]].tolist() == ["inner", "both_terminal"]
    assert {"BC", "CD", "EF"} < set(trained(run)["yes"])


@pytest.mark.parametrize(
    ("name", "changes", "distances", "lengths", "n_pairs"),
    [
        ("icl", {"far_share": "all", "train_sizes": "9"}, range(1, 9), (12, 16), 0),
        ("icl", {"train_sizes": "3-10", "steps": 3}, [1], (4, 6, 12), 0),
        ("icl", {"max_distance": 2, "hold_out_query": True, "n_items": 5}, [2], (14,), 0),
        ("mixture", {}, [1], (12,), 6),
        ("mixture", {"in_weights_share": 1}, [], (12,), 6),
        ("mixture", {"in_weights_share": 0}, [1], (12,), 0),
        ("iwl", {"label_noise": 0.3}, [], (12,), 6),
        ("classification", {"train_sizes": []}, [], (12,), 0),
    ],
)
def test_each_regime(name, changes, distances, lengths, n_pairs):
    experience = quick(name, records=1, **changes).experience
    assert (experience.distances, experience.lengths) == (tuple(distances), lengths)
    assert experience.in_weights == tuple((item, item + 1) for item in range(n_pairs))


def test_a_resumed_run_remembers_what_it_was_asked_before(tmp_path, monkeypatch):
    options = {"block_steps": 64, "steps": 67, "records": 1, "checkpoints": 0, "out": tmp_path}
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(loop, "_TRAINING_PER_SAVE", -1)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "typical_loss", lambda *_: 1 / 0)
        quick("iwl", **options)
    assert quick("iwl", **options).experience.first_asked == (((0, 1), 0), ((1, 2), 64))


def test_groups_are_those_of_the_hierarchy_that_was_learned():
    def groups(run, pairs, **changes):
        return tic.evaluate(run, 1, **changes).by_pair().group[pairs].tolist()

    whole, lists = quick("iwl"), quick("iwl", paradigm="two_lists", n_items=8)
    assert groups(whole, ["CE", "AE"], n_items=5) == ["inner", "one_terminal"]
    assert groups(whole, ["BD"], max_distance=2) == ["inner"]
    assert groups(lists, ["BD", "CF"], paradigm="line") == ["one_terminal", "between_inner"]


def test_a_curriculum_is_asked_only_for_steps_that_are_taken():
    scales = torch.linspace(0.5, 1, 6)

    def curriculum(world, n_contexts, generator):
        batch = SAMPLERS["regression"](world, n_contexts, generator)
        batch.targets.mul_(scales[world.steps(n_contexts), None])
        return batch

    assert quick("regression", sampler=curriculum).history.index[-1] == 6
