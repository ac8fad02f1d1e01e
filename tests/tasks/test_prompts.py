"""Strings to episodes, with a tokenizer that merges bytes as GPT-2's does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

import ticircuits as tic
from ticircuits import circuits
from ticircuits.language.loading import load_model
from ticircuits.tasks.prompts import from_text

NAMES = ["Ann", "Anna", "Mary", "John"]
SHORT = "Mary and John met. John gave it to"
LONG = "When Anna and Ann met at noon, Ann gave it to"


@pytest.fixture(scope="module")
def original():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 40}
        config = GPT2Config(vocab_size=400, initializer_range=0.5, **sizes)
        return AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(scope="module")
def model(original):
    merges = ByteLevelBPETokenizer()
    text = [SHORT, LONG, " Mary her", " 17 1700\n00\n32 n"]
    merges.train_from_iterator(text, 400, 1, show_progress=False, special_tokens=["<s>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=merges._tokenizer, bos_token="<s>", eos_token="<s>"
    )
    return load_model(original, torch.device("cpu"), tokenizer)


def words(model, made, role):
    """For each prompt, the text before a role, and the role's."""
    decode, found = model.tokenizer.decode, []
    for row, mask in zip(made["tokens"], made["roles"][role], strict=True):
        found.append((decode(row[1 : int(mask.int().argmax())]), decode(row[mask])))
    return found


@torch.no_grad()
def test_margins_are_those_of_each_prompt_alone(model, original):
    targets, foils = [" Mary", " Anna"], [" John", " Ann"]
    episodes = tic.Episodes(**from_text(model, [SHORT, LONG], targets, foils))
    wanted = []
    for prompt, target, foil in zip([SHORT, LONG], targets, foils, strict=True):
        logits = original(torch.tensor([model.tokenizer.encode(f"<s>{prompt}")])).logits[0, -1]
        wanted.append(logits[model.to_single_token(target)] - logits[model.to_single_token(foil)])
    got = circuits.per_episode(model, episodes, circuits.margin)
    torch.testing.assert_close(got, torch.stack(wanted), atol=1e-4, rtol=0)


def test_sets_of_answers_are_padded_and_hold_a_token_once(model):
    mary, her, john, ann = map(model.to_single_token, [" Mary", " her", " John", " Ann"])
    made = from_text(model, [SHORT, LONG], [[" Mary", " her", mary], " her"], {" John", " Ann"})
    assert made["targets"].tolist() == [sorted([mary, her]), [her, -1]]
    assert made["foils"].tolist() == [sorted([john, ann])] * 2


def test_an_answer_that_would_merge_with_the_prompt_is_the_token_that_it_is(model):
    assert model.to_str_tokens(" 1700", prepend_bos=False) == [" 1700"]
    made = from_text(model, ["Mary met John at 17"], "32", "00")
    assert model.to_string(made["tokens"][0, -1]) == " 17"
    assert model.to_str_tokens(torch.cat([made["targets"], made["foils"]])) == ["32", "00"]


def test_one_bos_where_the_model_has_one(model, monkeypatch):
    def opening(prompt):
        made = from_text(model, [prompt], " Mary", " John", {"who": "Mary"})
        assert model.tokenizer.decode(made["tokens"][made["roles"]["who"]]) == "Mary"
        return model.to_str_tokens(made["tokens"][0, :2])

    assert opening(SHORT) == opening(f"<s>{SHORT}") == ["<s>", "Mary"]
    monkeypatch.setattr(model.cfg, "default_prepend_bos", False)
    assert opening(SHORT) == ["Mary", " and"]


def test_roles_for_all_prompts_or_for_each(model):
    roles = {"verb": "gave it", "again": [("John", 2), (" Ann", -1)], "time": [None, "noon"]}
    made = from_text(model, [SHORT, LONG], " Mary", " John", roles)
    assert [text for _, text in words(model, made, "verb")] == [" gave it"] * 2
    assert words(model, made, "again") == [
        ("Mary and John met.", " John"),
        ("When Anna and Ann met at noon,", " Ann"),
    ]
    assert [text for _, text in words(model, made, "time")] == ["", " noon"]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(NAMES), min_size=1, max_size=8), min_size=1), st.data())
def test_a_numbered_role_is_that_word_in_that_place(model, lists, data):
    chosen = [data.draw(st.integers(0, len(names) - 1)) for names in lists]
    pairs = list(zip(lists, chosen, strict=True))
    places = [(names[n], names[: n + 1].count(names[n])) for names, n in pairs]
    prompts = ["".join(f" {name}" for name in names) for names in lists]
    made = from_text(model, prompts, " Mary", " John", {"it": places})
    assert made["roles"]["it"].nonzero()[:, 1].tolist() == [n + 1 for n in chosen]
    assert made["attention_mask"].sum(dim=1).tolist() == [len(names) + 1 for names in lists]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": " Josephine"}, "' Josephine' is not one token"),
        ({"targets": "Anna"}, "With a leading space it is: ' Anna'"),
        ({"targets": "Mary"}, "'Mary' would run into the last word"),
        ({"prompts": ["When An"], "targets": "n"}, "'n' would run into the last word"),
        ({"prompts": [" 17"], "targets": "0032"}, "'0032' is not one token"),
        ({"targets": ""}, "'' is not one token"),
        ({"prompts": [f"{SHORT} "], "targets": "Mary"}, "Move the prompt's last space"),
        ({"targets": [" Mary", " her"]}, "targets lists 2 entries, and there are 1 prompts"),
        ({"targets": [[]]}, "at least one word"),
        ({"targets": 400}, "from 0 to 399"),
        ({"foils": {" John", " Mary"}}, "' Mary' is both a target and a foil"),
        ({"roles": {"S": "John"}}, r"'John' 2 times\. Say which"),
        ({"roles": {"S": ("John", 0)}}, r"\('John', 1\) is the first"),
        ({"roles": {"S": ("John", 3)}}, "'John' 2 times"),
        ({"roles": {"S": "Anna"}}, "'Anna' 0 times"),
        ({"roles": {"S": "ave"}}, "not whole tokens.*' gave'"),
        ({"roles": {"other": "Mary"}}, "always added"),
        ({"prompts": [""]}, "no tokens"),
        ({"prompts": []}, "no prompts"),
        ({"model": "gpt2"}, "tic.language_model"),
    ],
)
def test_nothing_is_guessed(model, changes, message):
    usual = {"model": model, "prompts": [SHORT], "targets": " Mary", "foils": " John"}
    with pytest.raises(tic.InputError, match=message):
        from_text(**usual | changes)
