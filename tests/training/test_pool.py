"""`n_hierarchies`: icl on a pool of fixed hierarchies."""

import numpy as np
import pytest
import torch

import ticircuits as tic
from ticircuits.errors import InputError
from ticircuits.study.verdicts import departure
from ticircuits.tasks import SAMPLERS, SamplerWorld

QUICK = {"steps": 2, "records": 1, "checkpoints": 0, "progress": False, "device": "cpu"}


def hierarchies(vectors):
    return {tuple(each[:7].flatten().tolist()) for each in vectors}


def trained_on(run):
    world = SamplerWorld(run.config, run.items)
    return SAMPLERS["icl"](world, 400, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("count", [1, 5])
def test_training_shows_that_many_hierarchies_and_tests_draw_from_them_all(count):
    run = tic.train("icl", n_hierarchies=count, **QUICK)
    batch = trained_on(run)
    pool = hierarchies(batch.vectors)
    assert len(pool) == count
    assert len(batch.vectors.flatten(0, 1).unique(dim=0)) == 7 * count
    assert (batch.labels == batch.shown[..., 1] - batch.shown[..., 0]).all()
    assert ((batch.asked[..., 1] - batch.asked[..., 0]).abs() == 1).all()
    for source in ("weights", "agree", "conflict"):
        assert hierarchies(run.episodes(200, source=source).origin.batch.vectors) == pool
    new = run.episodes(200).origin.batch.vectors.flatten(0, 1)
    assert torch.cdist(new, batch.vectors.flatten(0, 1)).min() > 0.1


def test_a_large_pool_knows_what_it_was_asked_from_the_first_step(tmp_path):
    tic.train("icl", n_hierarchies=4096, out=tmp_path, **QUICK)
    run = tic.load(tmp_path)
    assert sorted(run.experience.in_weights) == sorted(run.task.shown)
    assert set(run.trained(run.task, "context")) == {"no"}
    assert len(hierarchies(trained_on(run).vectors)) > 360
    assert "pool" in departure(run.identity)


def test_fine_tuning_keeps_the_pool():
    run = tic.train("icl", n_hierarchies=3, **QUICK)
    for preset in ("icl", "iwl", "regression"):
        tuned = tic.train(preset, start=run, **QUICK)
        asked = tuned.episodes(60, source="agree").origin.batch.vectors
        assert hierarchies(asked) == hierarchies(trained_on(run).vectors)
    with pytest.raises(InputError, match="n_hierarchies cannot change"):
        tic.train("icl", start=run, n_hierarchies=4, **QUICK)


def test_it_is_a_key_of_a_grid(tmp_path):
    grid = {"n_hierarchies": [2, None]}
    table = tic.sweep("icl", grid=grid, seeds=1, out=tmp_path, n_layers=1, **QUICK).table
    probed = table[table.measure == "conflict_accuracy"]
    assert set(probed.cell) == {"icl,n_hierarchies=2"}
    assert table.cell.nunique() == 2


@pytest.mark.parametrize(
    ("preset", "changes", "cause"),
    [
        ("regression", {"n_hierarchies": 4}, "would do nothing"),
        ("icl", {"n_hierarchies": 10**7}, "the limit is"),
        ("icl", {"n_hierarchies": 4, "orthogonal_items": True}, "n_hierarchies"),
        ("icl", {"n_hierarchies": 20, "items": np.eye(100)}, "needs 184 with n_hierarchies=20"),
        ("iwl", {"n_hierarchies": 2, "items": np.eye(8)}, "needs 29 with n_hierarchies=2"),
    ],
)
def test_what_cannot_be_done_is_refused(preset, changes, cause):
    with pytest.raises(InputError, match=cause):
        tic.train(preset, **changes, **QUICK)
