"""Tiny random models of every family, against transformers' own outputs."""

import copy
import os
import re

import pytest
import torch
from helpers import ROOT
from safetensors.torch import load_file, save_file
from tiny_language import save_language_model, tiny_tokenizer
from transformer_lens import HookedTransformer
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

from ticircuits.errors import InputError
from ticircuits.language import loading
from ticircuits.language.families import FAMILIES, translate

CPU = torch.device("cpu")
SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
WIDE = {"intermediate_size": 48, "num_key_value_heads": 4}
SHARED = {"intermediate_size": 48, "num_key_value_heads": 2}
# Longer than the prompt on which loading checks a model, and shorter than those here.
WINDOW = {"sliding_window": 32}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}
GEMMA = SHARED | MIXED | {"head_dim": 16, "query_pre_attn_scalar": 9}
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LINEAR = {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 1024}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
BY_LAYER = {"sliding_attention": PLAIN, "full_attention": LINEAR}

LOADED = [
    ("apertus", SHARED | {"rope_parameters": LLAMA3}),
    ("bloom", {}),
    ("gemma", SHARED | {"head_dim": 16}),
    ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    ("gemma3_text", GEMMA | {"rope_parameters": BY_LAYER}),
    ("gpt2", {"n_inner": 48, "scale_attn_by_inverse_layer_idx": True}),
    ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 32}),
    ("gpt_neox", {"intermediate_size": 48, "rotary_pct": 0.5, "rotary_emb_base": 300}),
    ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
    ("gpt_oss", SHARED | MIXED | EXPERTS | {"head_dim": 16, "rope_parameters": YARN}),
    ("gptj", {"rotary_dim": 4, "layer_norm_epsilon": 0.1}),
    ("llama", SHARED | {"head_dim": 16, "rope_parameters": LLAMA3}),
    ("llama", WIDE | WINDOW | {"rope_parameters": LINEAR}),  # Llama ignores a window
    ("llama", WIDE | {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}),
    ("mistral", SHARED | WINDOW),
    ("mixtral", SHARED | WINDOW | EXPERTS),
    ("olmo", WIDE | {"clip_qkv": 1.5}),
    ("olmo2", WIDE),
    ("olmo2", SHARED),
    ("olmo3", SHARED | MIXED | {"rope_scaling": YARN}),
    ("olmoe", WIDE | {"num_experts": 3, "num_experts_per_tok": 2, "clip_qkv": 1.5}),
    ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    ("phi", WIDE),
    ("phi3", SHARED | WINDOW | {"partial_rotary_factor": 0.5}),
    ("qwen2", SHARED | MIXED | {"use_sliding_window": True, "rope_parameters": YARN}),
    ("qwen3", WIDE | WINDOW | {"head_dim": 16, "use_sliding_window": True, "max_window_layers": 1}),
]


def tiny_config(family, options):
    sizes = SIZES | options
    if family == "gpt_neo":  # whose config checks these before it knows their other names
        sizes |= {"num_layers": 2, "max_position_embeddings": 128}
    return AutoConfig.for_model(family, **copy.deepcopy(sizes))


def random_model(config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for weight in model.parameters():  # gains and biases too
            weight.data += torch.randn_like(weight) * 0.25
    return model.float().eval()


@torch.no_grad()
def assert_same_outputs(model, original, length=90):
    """On a whole prompt, one padded on the left, and one padded on the right."""
    tokens = torch.randint(40, (3, length), generator=torch.Generator().manual_seed(1))
    real = torch.ones_like(tokens, dtype=torch.bool)
    real[1, :20] = real[2, -20:] = False
    got = model(tokens, attention_mask=real.long()).log_softmax(-1)
    for row in range(3):
        wanted = original(tokens[row, real[row]][None]).logits[0].log_softmax(-1)
        torch.testing.assert_close(got[row, real[row]], wanted, atol=5e-4, rtol=0)


@pytest.mark.parametrize(("family", "options"), LOADED, ids=[family for family, _ in LOADED])
def test_a_family_gives_transformers_outputs(family, options, tmp_path):
    original = random_model(tiny_config(family, options))
    original.save_pretrained(tmp_path)
    model = loading.load_model(tmp_path, CPU, tiny_tokenizer())
    assert_same_outputs(model, original)


def test_the_text_half_of_gemma_3_loads():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 1}
    config = AutoConfig.for_model("gemma3", text_config=SIZES | GEMMA, vision_config=vision)
    original = random_model(config)
    assert_same_outputs(loading.load_model(original, CPU, tiny_tokenizer()), original)


def test_every_family_is_tested_and_in_the_manual():
    manual = (ROOT / "docs/language-models.md").read_text("utf-8")
    listed = re.search(r"(?s)## Families\n.*?\n\n(\|.*?)\n\n", manual)[1]
    first_column = "".join(row.split("|")[1] for row in listed.splitlines()[2:])
    assert set(re.findall(r"`(\w+)`", first_column)) == set(FAMILIES) == dict(LOADED).keys()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_positions_beyond_2048(family):
    options = {"num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    original = random_model(tiny_config(family, options))
    assert_same_outputs(loading.load_model(original, CPU, tiny_tokenizer()), original, 2100)


def test_blooms_unused_positions_are_zero_whatever_memory_held(monkeypatch):
    original = random_model(tiny_config("bloom", {}))
    monkeypatch.setattr(torch, "empty", lambda *a, f=torch.empty, **k: f(*a, **k).fill_(7))
    assert not loading.load_model(original, CPU, tiny_tokenizer()).W_pos.any()


@pytest.mark.parametrize(("family", "options"), [("gpt2", {}), ("qwen2", SHARED)])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_weights_are_folded_and_centred_as_transformer_lens_does_it(family, options):
    original = random_model(tiny_config(family, options))
    model = loading.load_model(original, CPU, tiny_tokenizer())
    theirs, has_means = HookedTransformer(model.cfg), family == "gpt2"
    weights = FAMILIES[family].convert(original, model.cfg)
    theirs.load_and_process_state_dict(
        weights, center_writing_weights=has_means, center_unembed=has_means
    )
    torch.testing.assert_close(dict(model.named_parameters()), dict(theirs.named_parameters()))


LONG_ROPE = YARN | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("falcon", {}, "family 'falcon'"),
        ("bert", {}, "family 'bert'"),
        ("llama", {"attention_bias": True}, "attention_bias=True"),
        ("llama", {"is_causal": False}, "is_causal=False"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("phi3", {"rope_parameters": LONG_ROPE}, "longrope"),
        ("mistral", WINDOW | {"rope_parameters": LINEAR}, "a window with"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim"),
        ("bloom", {"hidden_size": 36, "num_attention_heads": 6}, "6 heads"),
        ("phi", SHARED, "num_key_value_heads"),
    ],
)
def test_what_would_be_computed_differently_is_refused_from_the_config(family, options, named):
    with pytest.raises(InputError, match=named):
        translate(tiny_config(family, options))


def test_the_check_by_number_stops_what_the_config_did_not_tell(monkeypatch):
    monkeypatch.setitem(FAMILIES["llama"].fixed, "mlp_bias", True)
    original = random_model(tiny_config("llama", WIDE | {"mlp_bias": True}))
    with pytest.raises(InputError, match="does not reproduce"):
        loading.load_model(original, CPU, tiny_tokenizer())


def test_one_unfilled_weight_is_refused(tmp_path):
    file = save_language_model("llama", tmp_path) / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    del weights["model.norm.weight"]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(InputError, match=r"1 of its weights unfilled, such as model\.norm\.weight"):
        loading.load_model(tmp_path, CPU)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder in the place of the repository lab/tiny. It notes what is asked of it."""
    folder, asked = save_language_model("llama", tmp_path), []

    def from_folder(read):
        def reader(name, revision=None, **options):
            asked.append(revision)
            return read(folder, **options)

        return reader

    def cached_file(repository, name, revision=None, **_):
        asked.append(revision)
        return str(folder / name) if (folder / name).exists() else None

    def convert(*_, **__):
        asked.append("a pull request")
        return None, "main", False

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "cached_file", cached_file)
    monkeypatch.setattr(modeling_utils, "auto_conversion", convert)
    monkeypatch.setattr(AutoConfig, "from_pretrained", from_folder(AutoConfig.from_pretrained))
    monkeypatch.setattr(
        "transformers.AutoTokenizer.from_pretrained", from_folder(lambda *_, **__: tiny_tokenizer())
    )
    monkeypatch.setenv("DISABLE_SAFETENSORS_CONVERSION", "0")
    return folder, asked


def test_a_revision_holds_for_config_tokenizer_and_weights(hub):
    loading.load_model("lab/tiny", CPU, revision="step8")
    assert len(hub[1]) >= 3
    assert set(hub[1]) == {"step8"}
    with pytest.raises(InputError, match="revision is for"):
        loading.load_model(hub[0], CPU, revision="step8")


def test_a_repository_without_safetensors_gets_no_pull_request(hub):
    folder, asked = hub
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"a file named model\.safetensors"):
        loading.load_model("lab/tiny", CPU)
    assert "a pull request" not in asked
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "0"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_users_model_and_tokenizer_stay_as_they_were(dtype):
    exact = random_model(tiny_config("gpt2", {})).to(dtype).float()
    mine, tokenizer = copy.deepcopy(exact).to(dtype).train(), tiny_tokenizer()
    tokenizer.padding_side = "left"
    config, weights = copy.deepcopy((vars(mine.config), mine.state_dict()))
    model = loading.load_model(mine, CPU, tokenizer)
    assert_same_outputs(model, exact)
    for weight in model.parameters():
        weight.data.zero_()
    torch.testing.assert_close(mine.state_dict(), weights, atol=0, rtol=0)
    assert vars(mine.config) == config
    assert mine.training
    assert all(weight.requires_grad for weight in mine.parameters())
    assert (tokenizer.padding_side, tokenizer.pad_token) == ("left", None)


def test_a_model_needs_its_head_and_its_tokenizer(tmp_path):
    mine = random_model(tiny_config("gpt2", {"vocab_size": 32}))
    mine.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="has no tokenizer"):
        loading.load_model(tmp_path, CPU)
    with pytest.raises(InputError, match="a model from transformers"):
        loading.load_model(torch.nn.Linear(2, 2), CPU)
    with pytest.raises(InputError, match="tokenizer="):
        loading.load_model(mine, CPU)
    with pytest.raises(InputError, match="must be a plain GPT2LMHeadModel"):
        loading.load_model(mine.transformer, CPU, tiny_tokenizer())
    with pytest.raises(InputError, match="The tokenizer has 32 tokens, and the model 8"):
        loading.load_model(
            random_model(tiny_config("gpt2", {"vocab_size": 8})), CPU, tiny_tokenizer()
        )
