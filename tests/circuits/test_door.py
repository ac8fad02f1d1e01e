"""A user's own model goes through `tic.learner`, against tokens that are laid out by hand."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import in_browser, stock

import ticircuits as tic
from ticircuits import circuits

pytestmark = pytest.mark.filterwarnings("ignore::ticircuits.circuits.NoGapWarning")
WINS, LOSES, GAP = 17, 18, 19
IDS = np.arange(12)[:, None]


def encode(examples, labels, queries):
    marks = torch.where(labels > 0, WINS, LOSES)[..., None]
    context = torch.cat([examples, marks, torch.full_like(marks, GAP)], dim=2)
    return torch.cat([context.flatten(1), queries], dim=1)


def ending_on_a_gap(*given):
    return F.pad(encode(*given), (0, 1), value=GAP)


def door(**changes):
    parts = ("pair", "pair", "label", "other")
    options = {"encode": encode, "items": IDS, "parts": parts, "answers": (WINS, LOSES)}
    return tic.learner(stock(n_ctx=50), **options | changes)


@pytest.fixture(params=[nullcontext, tic.plain_passes], ids=["fast", "plain"])
def mine(request):
    with request.param():
        yield door()


@torch.no_grad()
def by_hand(model, batch):
    rows = []
    for ids, shown, labels, asked in zip(
        batch.vectors[..., 0].long(), batch.shown, batch.labels, batch.asked, strict=True
    ):
        context = []
        for pair, label in zip(shown, labels, strict=True):
            context += [*ids[pair].tolist(), WINS if label > 0 else LOSES, GAP]
        logits = model(torch.tensor([context + ids[pair].tolist() for pair in asked]))[:, -1]
        rows.append(logits[:, WINS] - logits[:, LOSES])
    return torch.stack(rows)


@pytest.mark.parametrize("changes", [{}, {"n_items": 5}, {"paradigm": "ring", "n_items": 4}])
def test_evaluate(mine, changes):
    expected = tic.evaluate(mine, 3, predictor=lambda batch: by_hand(mine.model, batch), **changes)
    assert np.allclose(tic.evaluate(mine, 3, **changes).outputs, expected.outputs, atol=1e-6)


def test_roles_and_counterfactuals(mine):
    clean = mine.episodes(12, "adjacent")
    tokens, roles = clean.tokens, clean.roles
    assert torch.equal(tokens[roles["matching_pair"]].view(12, 2), tokens[:, -2:])
    assert torch.equal(tokens[roles["query_items"]], tokens[:, -2])
    assert torch.equal(tokens[roles["matching_label"]], clean.targets)
    assert (tokens[clean.by_part().roles["other"]] == GAP).all()
    assert torch.equal(
        circuits.flip_matching_label(clean).tokens != tokens, roles["matching_label"]
    )
    assert (circuits.replace_item(clean, "A").tokens != tokens).sum(dim=1).tolist() == [2] * 12
    assert clean.token_names()[-3:] == ["·", "AB", "AB?"]
    for changed in (circuits.break_link(clean, "CD"), circuits.reverse_query(clean)):
        outputs = circuits.per_episode(mine.model, changed, "output")
        assert torch.allclose(outputs, by_hand(mine.model, changed.origin.batch)[:, 0])


def test_patching(mine):
    clean = mine.episodes(6, "adjacent")
    corrupt, where = circuits.flip_links(clean), clean.roles["matching_label"]
    logits = [mine.model(t) for t in (corrupt.tokens, clean.tokens.where(where, corrupt.tokens))]
    before, after = (circuits.margin(each[:, -1], clean).mean().item() for each in logits)
    table = circuits.patch(mine.model, clean, corrupt, "resid_pre")
    assert table.effect[0, "matching_label"] == pytest.approx(after - before)


def test_a_prefix_a_task_and_a_list_of_ids(tmp_path):
    def after_bos(examples, labels, queries):
        context = torch.cat([examples, WINS + (1 - labels[..., None]) // 2], dim=2)
        return F.pad(torch.cat([context.flatten(1), queries], dim=1), (1, 0), value=GAP)

    options = {"items": IDS[:, 0], "parts": ("pair", "pair", "label"), "answers": (WINS, LOSES)}
    mine = tic.learner(stock(n_ctx=27), after_bos, **options, prefix=1, n_items=5)
    clean = mine.episodes(8, "adjacent")
    assert torch.equal(clean.tokens[clean.roles["matching_label"]], clean.targets)
    assert torch.equal(clean.tokens[clean.by_link().roles["query_items"]], clean.tokens[:, -2])
    assert len(clean.token_names()) == 27 and clean.token_names()[0] == "·"
    assert "of inner pairs" in tic.report(mine, tmp_path / "page.html").read_text()


def test_our_own_model_answers_alike_through_the_door(icl):
    def as_vectors(examples, labels, queries):
        marks = F.pad(3 * labels[..., None], (0, 63))
        return torch.cat([torch.stack([examples, marks], 2).flatten(1, 2), queries[:, None]], 1)

    mine = tic.learner(icl.model, as_vectors, items=icl.items.held_out)
    assert np.allclose(tic.evaluate(mine, 8).outputs, tic.evaluate(icl, 8).outputs, atol=1e-4)
    ours, theirs = (circuits.pca(icl.model, each.episodes(84)).PC1 for each in (mine, icl))
    assert np.allclose(ours, theirs, atol=1e-3)


def test_one_token_for_a_pair_with_its_label():
    def joined(examples, labels, queries):
        context = torch.cat([examples, labels[..., None]], dim=2)
        return torch.cat([context, F.pad(queries, (0, 1))[:, None]], dim=1)

    model = stock(d_model=5, n_ctx=13, d_vocab_out=1)
    items = np.random.default_rng(0).normal(size=(9, 2))
    episodes = tic.learner(model, joined, items=items, parts=["label"]).episodes(2, "AB")
    assert episodes.tokens[episodes.roles["matching_label"]][:, -1].tolist() == [1, 1]
    assert episodes.token_names()[-1] == "AB?"


def test_a_report_and_a_comparison(tmp_path):
    page = in_browser(tic.report(door(), tmp_path / "page.html"))
    assert "of inner pairs" in page and "It infers" not in page and "not infer" not in page
    rows = pd.DataFrame({"a": [1, 2, 1] * 4, "b": [2, 3, 3] * 4, "ok": 1})
    trials = tic.read_trials(rows, first="a", second="b", correct="ok")
    assert "own model" in tic.compare(trials, [door()]).scores.index


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"parts": ("pair", "pair", "label")}, r"encode gave \(2, 50\).*\(2, 38\)"),
        ({"parts": ("pair", "pair")}, "needs a 'label'"),
        ({"encode": lambda *given: (encode(*given) + torch.randint(2, (2, 50))) % 20}, "is random"),
        ({"answers": None}, "Give answers"),
        ({"answers": (3, 20)}, "Give answers"),
        ({"items": IDS[:, :, None]}, "one for each item"),
        ({"parts": ("pair", "pair", "other", "label"), "encode": ending_on_a_gap}, "Token 2 chan"),
        ({"parts": ("pair", "other", "label", "other")}, "Token 1 changes with the pairs"),
        ({"items": IDS % 5}, "different rows"),
    ],
)
def test_a_mistake_is_named_at_once(changes, message):
    with pytest.raises(tic.InputError, match=message):
        door(**changes)


def test_no_stranger_is_made_up_and_no_item_is_taken_for_trained():
    mine = door(items=IDS[:7])
    with pytest.raises(tic.InputError, match="no item to spare"):
        circuits.replace_item(mine.episodes(2), "A")
    with pytest.raises(tic.InputError, match="needs trained items"):
        tic.evaluate(mine, source="weights")
