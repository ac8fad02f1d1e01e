"""A language model's bias is that of the model as it is run."""

import copy
import pickle

import numpy as np
import pytest
import torch
from tiny_language import save_language_model

import ticircuits as tic
from ticircuits import circuits

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
ANALYSES = {
    "measure": lambda m, e: circuits.per_episode(m, e, "margin"),
    "forward": lambda m, e: circuits.margin(circuits.forward(m, e)[0].detach(), e),
    "ablate_each": lambda m, e: circuits.ablate_each(m, e, metric="margin").margin,
    "direct_attribution": lambda m, e: circuits.direct_attribution(m, e).margin,
    "patch": lambda m, e: circuits.patch(m, e, circuits.flip_links(e), "v").effect,
    "attribution_patch": lambda m, e: (
        circuits.attribution_patch(m, e, circuits.flip_links(e)).effect
    ),
    "score_edges": lambda m, e: circuits.score_edges(m, e, circuits.flip_links(e), steps=1),
    "run_circuit": lambda m, e: circuits.run_circuit(
        m, e, [("embed", (1, 0), "v", "label"), ((1, 0), "output", "readout")], "zero"
    ),
}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return tic.language_model(
        save_language_model("gpt2", tmp_path_factory.mktemp("lm")), device="cpu"
    )


@pytest.mark.parametrize("name", ANALYSES)
def test_each_analysis_is_the_mean_over_a_query_and_its_reverse(lm, name):
    episodes, analysis = lm.episodes(4, "adjacent"), ANALYSES[name]
    raw = episodes.with_bias(), circuits.reverse_query(episodes.with_bias())
    with circuits.ablate(lm.model, [(0, 1)]):  # after the episodes were drawn
        one_way, other_way = (np.asarray(analysis(lm.model, each)) for each in raw)
        assert np.allclose(analysis(lm.model, episodes), (one_way + other_way) / 2, atol=1e-4)
    assert not np.allclose(one_way, other_way, atol=1e-3)


def test_with_every_head_resampled_no_pair_has_a_margin(lm):
    with circuits.keep_only(lm.model, [], "resample", lm.episodes(8)):
        assert np.abs(tic.evaluate(lm, 2).outputs).max() < 1e-5


def test_episodes_are_copied_without_their_model(lm):
    episodes = lm.episodes(4)
    expected = circuits.per_episode(lm.model, episodes, "margin")
    stored = pickle.dumps(episodes)
    assert b"HookedTransformer" not in stored
    for copied in (pickle.loads(stored), copy.deepcopy(episodes)):
        assert torch.equal(circuits.per_episode(lm.model, copied, "margin"), expected)


def test_padding_without_a_mask_is_refused(lm):
    tokens = lm.model.to_tokens([" apple bag ball", " bed"])
    with pytest.raises(tic.InputError, match="no attention_mask"):
        circuits.measure(lm.model, tic.Episodes(tokens, [5, 6], foils=[7, 8]))
