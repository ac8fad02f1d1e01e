import numpy as np
import pytest
import torch
from helpers import untrained

import ticircuits as tic
from ticircuits import circuits


def test_pca_equals_an_eigendecomposition():
    run = untrained()
    episodes = run.episodes(84)
    means = (
        run.model.run_with_cache(episodes.tokens)[1]["resid_post", -1][:, -1]
        .reshape(2, 42, -1)
        .mean(0)
    )
    variances, axes = np.linalg.eigh(np.cov(means.numpy().T))
    table = circuits.pca(run.model, episodes)
    assert table.attrs["explained"] == pytest.approx(
        variances[::-1][:2] / variances.sum(), rel=1e-4
    )
    assert np.allclose(
        table.PC1.abs(), abs((means - means.mean(0)).numpy() @ axes[:, -1]), atol=1e-4
    )


def test_a_probe_finds_a_planted_value_and_not_an_absent_one():
    run = untrained()
    episodes = run.episodes(420)
    planted = episodes.tokens[:, -1, 2]
    table = circuits.probe(run.model, episodes, "resid_pre", values=planted)
    assert table.r2[0] > 0.99
    assert table.shuffled_r2.max() < 0.05
    assert circuits.probe(run.model, episodes, "resid_pre").r2[0] < 0.05


def test_steering_the_last_layer_moves_the_output_by_its_readout():
    run = tic.load("iwl", device="cpu")
    episodes = run.episodes(84)
    direction = circuits.find_direction(run.model, episodes)
    table = circuits.steer(run.model, episodes, direction, strengths=[0, 2])
    moved = table.loc[2] - table.loc[0]
    assert moved.steered == pytest.approx(2 * (direction @ run.model.W_U).item(), rel=1e-3)
    assert moved.steered > 2 * abs(moved.random)


@pytest.mark.parametrize("site", ["q", "z", "pattern", "attn_out"])
def test_any_site(site):
    run = untrained()
    episodes = run.episodes(42)
    direction = circuits.find_direction(run.model, episodes, site, 0)
    assert circuits.steer(run.model, episodes, direction, site, 0).steered.nunique() == 7
    with pytest.raises(tic.InputError, match="entries"):
        circuits.steer(run.model, episodes, torch.ones(3), site, 0)


def test_knowing_only_the_ends_correlates_with_distance_but_not_over_inner_pairs():
    run = untrained()
    episodes = run.episodes(84)
    first, second = episodes.origin.batch.asked[:, 0].T
    ends = torch.tensor([5.0, 0, 0.1, 0, 0.1, 0, -5])
    planted = (ends[first] - ends[second])[:, None, None] * torch.ones(25, 48)
    with run.model.hooks(
        [("blocks.1.hook_resid_post", lambda resid, hook: planted + 1e-4 * resid)]
    ):
        notes = circuits.pca(run.model, episodes).attrs
    inner = np.array(episodes.groups) == "inner"
    values, distances = planted[:, 0, 0], episodes.signed_distances
    assert notes["r"] == pytest.approx(np.corrcoef(values, distances)[0, 1], abs=0.01)
    assert notes["r_inner"] == pytest.approx(
        np.corrcoef(values[inner], distances[inner])[0, 1], abs=0.01
    )
    assert notes["r"] > 0.7 > 0.1 > abs(notes["r_inner"])


def test_the_probes_control_shows_that_fixed_items_need_no_training():
    run = tic.load("iwl", device="cpu")
    assert circuits.probe(run.model, run.episodes(168))[["r2", "untrained_r2"]].min(axis=None) > 0.9
