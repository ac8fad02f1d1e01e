"""Tiny random language models, made here, and GPT-2 where it can be downloaded."""

import runpy

import numpy as np
import pytest
import torch
from helpers import ROOT, in_browser, needs
from tiny_language import CONFIGS, VOCABULARY, save_language_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import ticircuits as tic
from ticircuits import circuits, cli
from ticircuits.language import learner, loading


@pytest.fixture(scope="module", params=CONFIGS)
def folder(request, tmp_path_factory):
    return save_language_model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def lm(folder):
    return tic.language_model(folder, words=learner.NOUNS[:12], device="cpu")


@torch.no_grad()
def by_hand(folder, lm, prompts):
    """Hugging Face's own model, on the text."""
    rows = lm.model.tokenizer(prompts, add_special_tokens=False)["input_ids"]
    tokens = torch.tensor([[0, *row] for row in rows])
    logits = AutoModelForCausalLM.from_pretrained(folder)(tokens).logits[:, -1]
    return logits[:, VOCABULARY.index(" yes")] - logits[:, VOCABULARY.index(" no")]


def test_evaluate_equals_the_hubs_model_on_the_text(folder, lm):
    def raw(batch):
        return by_hand(folder, lm, lm.layout.prompts(batch)).view_as(batch.targets)

    expected = tic.evaluate(lm, 2, predictor=raw).outputs
    biased = tic.language_model(lm, words=learner.NOUNS[:12], remove_bias=False)
    assert np.allclose(tic.evaluate(biased, 2).outputs, expected, atol=1e-3)
    reverse = [lm.task.pairs.index(pair[::-1]) for pair in lm.task.pairs]
    assert np.allclose(
        tic.evaluate(lm, 2).outputs, (expected - expected[:, reverse]) / 2, atol=1e-3
    )


def test_a_leaning_to_one_answer_changes_no_evaluation_and_no_mean_margin(lm):
    def results():
        margin = circuits.measure(lm.model, lm.episodes(6, "adjacent"), circuits.margin)
        return [margin, *tic.evaluate(lm, 1).outputs[0]]

    before = results()
    lm.model.b_U.data[VOCABULARY.index(" yes")] += 30
    assert np.allclose(results(), before, atol=1e-3)


def test_each_context_is_computed_once_unless_a_hook_needs_whole_prompts(lm):
    def rows_seen(declare):
        rows = []
        count = declare(lambda resid, hook: rows.append(resid.shape[:2].numel()))
        with lm.model.hooks([("blocks.0.hook_resid_post", count)]):
            tic.evaluate(lm, 4)
        return sum(rows)

    assert rows_seen(tic.tokenwise) < 4 * 42 * 64 / 10
    assert rows_seen(lambda hook: hook) == 4 * 42 * 64
    with circuits.ablate(lm.model, [(0, 1)], "mean", lm.episodes(8)):
        episodes = lm.episodes(1, "BD")
        both = (episodes, circuits.reverse_query(episodes))
        expected = sum(circuits.per_episode(lm.model, each, circuits.margin) for each in both) / 2
        answer, _ = lm.answerer(episodes.origin.batch)
        assert answer(episodes.origin.batch).item() == pytest.approx(expected.item(), abs=1e-4)


def test_roles_point_at_the_right_words_and_every_analysis_takes_them(lm):
    clean = lm.episodes(12, "adjacent")
    roles, tokens = clean.roles, clean.tokens
    assert torch.equal(tokens[roles["matching_pair"]], tokens[roles["query_items"]])
    assert torch.equal(tokens[roles["matching_label"]], clean.targets)
    assert torch.equal(tokens[roles["mirrored_label"]], clean.foils)
    corrupt = circuits.flip_matching_label(clean)
    assert torch.equal(corrupt.tokens != tokens, roles["matching_label"])
    assert (circuits.replace_item(clean, "A").tokens != tokens).sum(dim=1).tolist() == [2] * 12
    margin = circuits.measure(lm.model, clean, circuits.margin)
    assert circuits.direct_attribution(lm.model, clean).margin.sum() == pytest.approx(
        margin, abs=1e-4
    )
    assert circuits.head_scores(lm.model, clean).notna().all(axis=None)
    assert circuits.probe(lm.model, lm.episodes(42)).shape == (2, 3)


def test_templates_tasks_and_items_with_a_known_order(lm):
    words = learner.NOUNS[:12]
    other = tic.language_model(
        lm, template=" {second}> {first}? {answer}\n", answers=["true", "false"], words=words
    )
    assert other.prompt(n_items=3, pair="AC").count("\n") == 4
    assert " nine eight: yes\n" in lm.prompt(source="agree")
    assert " nine eight: no\n" in lm.prompt(source="conflict")
    assert lm.prompt(source="weights").count("eight") == 1
    assert "undetermined" in tic.evaluate(lm, 1, paradigm="ring", n_items=5).by_group().index


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"words": ["apple", "bags", "ball", "bed"]},
            "not one token each in this template: 'bags'",
        ),
        ({"answers": ["yes", "nos"]}, "The answer 'nos' is not one token"),
        ({"template": "{answer} {first} {second}"}, "and then {answer}"),
        ({"words": ["apple", "apple", "bag"]}, "given twice"),
    ],
)
def test_text_that_would_not_line_up_is_refused_by_name(lm, options, message):
    with pytest.raises(tic.InputError, match=message):
        tic.language_model(lm, **{"words": learner.NOUNS[:12]} | options)


def test_no_pickles_and_no_model_that_will_not_fit(folder, tmp_path, monkeypatch):
    for path in folder.glob("*.json"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(tic.InputError, match="safetensors weights"):
        tic.language_model(tmp_path)
    monkeypatch.setattr(loading, "_free_bytes", lambda: 1000)
    with pytest.raises(tic.InputError, match="GB of memory"):
        tic.language_model(tmp_path, device="cpu")


def test_the_command_writes_a_page(folder, tmp_path):
    words = ",".join(learner.NOUNS[:12])
    arguments = [
        "language-model",
        str(folder),
        "--out",
        str(tmp_path),
        "--words",
        words,
        "--contexts",
        "2",
    ]
    assert "inner 0." in CliRunner().invoke(cli.app, arguments, catch_exceptions=False).stdout
    assert "the model outputs" in in_browser(tmp_path / "report.html")


def test_the_published_heads_of_gpt2_are_found():
    try:
        model = tic.language_model("openai-community/gpt2").model
    except tic.InputError:
        needs(False, "GPT-2, from huggingface.co")
        raise
    example = runpy.run_path(str(ROOT / "examples/gpt2_circuits.py"))
    heads = {kind: set(s.index) for kind, s in example["published_heads"](model, count=6).items()}
    assert heads["previous token"] == {(4, 11)}
    assert heads["induction"] == {(5, 1), (5, 5), (6, 9), (7, 2), (7, 10)}
    assert {(9, 9), (9, 6)} <= heads["name movers"]
    assert heads["negative name movers"] == {(10, 7), (11, 10)}
    assert {(7, 9), (8, 6), (8, 10)} <= heads["inhibition"]
