"""An induction circuit written by hand: every method must find it, and nothing else."""

import pytest
from helpers import INDUCTION, PREVIOUS, hand_built

import ticircuits as tic
from ticircuits import circuits


def standing_out(values, level=0.1):
    return set(values.index[values.abs() > level])


@pytest.fixture
def clean(built):
    return built.episodes(96, "adjacent")


def test_scores(built, clean):
    assert tic.evaluate(built, 16).by_group().accuracy["adjacent"] == 1
    assert standing_out(circuits.previous_token_scores(built.model, clean).previous_token, 0.3) == {
        PREVIOUS
    }
    induction = circuits.induction_scores(built.model, clean).induction
    assert standing_out(induction) == {INDUCTION}
    assert induction[INDUCTION] == pytest.approx(1, abs=0.01)
    assert not standing_out(circuits.mirror_scores(built.model, clean).mirror)


def test_swapping_the_slots_makes_a_mirror_head(built, clean):
    query = built.model.blocks[1].attn.W_Q.data[INDUCTION[1]]
    query[64:82] = query[64:82].roll(9, dims=0)
    scores = circuits.head_scores(built.model, clean)
    assert (standing_out(scores.mirror), standing_out(scores.induction)) == ({INDUCTION}, set())


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_patching(built, clean, direction):
    def found(counterfactual, site):
        table = circuits.patch(built.model, clean, counterfactual(clean), site, direction=direction)
        return standing_out(table.normalised)

    assert found(circuits.flip_matching_label, "z") == {(*INDUCTION, "query")}
    assert found(circuits.flip_matching_label, "v") == {(*INDUCTION, "matching_label")}
    assert found(circuits.reverse_query, "q") == {(*INDUCTION, "query")}
    assert found(circuits.reverse_query, "pattern") == {(*INDUCTION, "query")}
    assert {key[:2] for key in found(circuits.replace_item, "z")} == {PREVIOUS, INDUCTION}


def test_the_one_path(built, clean):
    paths = circuits.patch_paths(built.model, clean, circuits.replace_item(clean))
    assert standing_out(paths.normalised) == {(*PREVIOUS, *INDUCTION, "k")}


def test_composition(built):
    built.model.blocks[1].attn.W_Q.data[INDUCTION[1], 24] = 0  # leave only the content match
    scores = circuits.composition_scores(built.model).composition
    assert scores.idxmax() == (*PREVIOUS, *INDUCTION, "k")
    assert scores.max() == pytest.approx(18**-0.5, rel=1e-3)  # two 18-wide identities


def test_weights_by_block(built):
    blocks = circuits.qk_blocks(built.model, through=PREVIOUS).identity[INDUCTION]
    assert blocks["first_item", "first_item"] == pytest.approx(1)
    assert blocks["second_item", "second_item"] == pytest.approx(1)
    assert standing_out(circuits.qk_blocks(built.model).norm[PREVIOUS]) == {
        ("position", "position")
    }
    assert circuits.ov_blocks(built.model).norm[(*INDUCTION, "label", "position")] == pytest.approx(
        1 / 3
    )


def test_direct_attribution(built, clean):
    assert standing_out(circuits.direct_attribution(built.model, clean).margin) == {INDUCTION}


def test_twins_hide_from_single_ablation_but_share_the_shapley_value():
    twins = hand_built(copies=[(1, 0), (1, 3)])
    episodes = twins.episodes(240, "adjacent")
    assert circuits.essential_heads(circuits.ablate_each(twins.model, episodes)) == [PREVIOUS]
    values = circuits.shapley_values(twins.model, episodes).shapley
    assert values.tolist() == pytest.approx([0.25, 0, 0, 0.25], abs=0.04)


def test_the_essential_set(built, clean):
    assert circuits.essential_set(built.model, clean) == [PREVIOUS]
    twins = hand_built(copies=[(1, 0), (1, 3)])
    assert circuits.essential_set(twins.model, clean, layer=1) == [(1, 0), (1, 3)]


def test_the_output_block_tells_a_copied_label_from_a_reversed_one(built):
    def sign():
        return circuits.ov_blocks(built.model).identity[(*INDUCTION, "label", "output")]

    assert sign() == pytest.approx(1)
    built.model.blocks[1].attn.W_O.data *= -1
    assert sign() == pytest.approx(-1)


def test_one_head_kept_works_only_if_it_is_the_induction_head(built, clean):
    kept = circuits.keep_each(built.model, clean, beside=[PREVIOUS]).accuracy
    assert set(kept.index[kept > 0.8]) == {INDUCTION}


def test_attention_by_role(built, clean):
    table = circuits.attention_by_role(built.model, clean).loc[INDUCTION]
    assert table.attention["matching_label"] == pytest.approx(1, abs=0.01)
    assert table.tokens["other"] == 20
    # For an inner pair it falls back on the four examples that have an item in the same slot.
    inner = circuits.attention_by_role(built.model, built.episodes(96, "inner").by_item())
    halves = inner.attention[INDUCTION][["first_left_label", "second_right_label"]]
    assert halves.tolist() == pytest.approx([0.5, 0.5], abs=0.05)
