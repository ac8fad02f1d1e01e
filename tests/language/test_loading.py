"""Tiny random models of every family, against transformers' own outputs."""

import copy
import os
import re

import pytest
import torch
from helpers import ROOT
from safetensors.torch import load_file, save_file
from tiny_language import save_language_model, tiny_tokenizer
from torch.nn import Parameter, Sequential
from transformer_lens import HookedTransformer
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, modeling_utils

import ticircuits as tic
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


def bridge_of(original, folder):
    original.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return TransformerBridge.boot_transformers(str(folder), device="cpu")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2"])
def test_a_bridge_gives_transformers_outputs_and_keeps_its_bos(family, tmp_path):
    original = random_model(tiny_config(family, dict(LOADED)[family]))
    bridge = bridge_of(original, tmp_path)
    bridge.enable_compatibility_mode(no_processing=True)
    before, _ = bridge.run_with_cache(" apple bag")
    model = tic.language_model(bridge, device="cpu").model
    assert_same_outputs(model, original)
    assert torch.equal(model.to_tokens(" apple bag"), bridge.to_tokens(" apple bag"))
    assert torch.equal(bridge(" apple bag"), before)


@torch.no_grad()
def test_what_a_bridge_would_lose_is_refused(tmp_path):
    bridge = bridge_of(random_model(tiny_config("gpt_neox", {})), tmp_path)
    with (
        bridge.hooks([("blocks.1.attn.hook_z", lambda z, hook: z)]),
        pytest.raises(InputError, match=r"a hook on blocks\.1"),
    ):
        loading.load_model(bridge, CPU)
    bridge.blocks[1].attn.v.weight[0, 0] += 1e-4
    with pytest.raises(InputError, match=r"blocks\.1.* differs from its joint matrix"):
        loading.load_model(bridge, CPU)
    bridge.enable_compatibility_mode()
    with pytest.raises(InputError, match="processed weights"):
        loading.load_model(bridge, CPU)
    neo = bridge_of(random_model(tiny_config("gpt_neo", dict(LOADED)["gpt_neo"])), tmp_path)
    with pytest.raises(InputError, match="TransformerBridge of GPT-Neo"):
        loading.load_model(neo, CPU)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_a_bias_that_a_user_gave_the_head_is_kept(family):
    mine = random_model(tiny_config(family, WIDE))
    mine.lm_head.bias = Parameter(torch.linspace(-3, 3, 40))
    mine(torch.tensor([[1]]), output_hidden_states=True)  # which leaves transformers' own hooks
    assert_same_outputs(loading.load_model(mine, CPU, tiny_tokenizer()), mine)


# They change nothing on the prompt that loading checks.
EDITS = {
    "a hook on model.layers.1.mlp": lambda mlp: mlp.register_forward_hook(lambda *_: None),
    "mlp.act_fn must be a plain": lambda mlp: setattr(mlp, "act_fn", Sequential(mlp.act_fn)),
    "mlp must be a plain": lambda mlp: setattr(mlp, "forward", mlp.forward),
    "up_proj must be a plain": lambda mlp: setattr(mlp.up_proj, "bias", Parameter(torch.zeros(48))),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_that_would_be_lost_is_refused_by_name(message):
    mine = random_model(tiny_config("llama", WIDE))
    EDITS[message](mine.model.layers[1].mlp)
    with pytest.raises(InputError, match=message):
        loading.load_model(mine, CPU, tiny_tokenizer())


def test_a_users_model_is_checked_against_itself_and_not_its_config():
    mine = random_model(tiny_config("llama", WIDE))
    mine.model.layers[0].self_attn.scaling = 1.0
    with pytest.raises(InputError, match="does not reproduce"):
        loading.load_model(mine, CPU, tiny_tokenizer())


def test_a_rotary_model_that_was_cast_to_16_bits_loads():
    exact = random_model(tiny_config("llama", WIDE))
    for weight in exact.parameters():
        weight.data = weight.data.bfloat16().float()
    model = loading.load_model(copy.deepcopy(exact).bfloat16(), CPU, tiny_tokenizer())
    assert_same_outputs(model, exact)


def test_a_padding_token_that_the_model_lacks_is_not_used():
    tokenizer, prompts = tiny_tokenizer(), [" apple bag", " ball"]
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    mine = random_model(tiny_config("gpt2", {"vocab_size": tokenizer.pad_token_id}))
    model = loading.load_model(mine, CPU, tokenizer)
    assert model.to_tokens(prompts).max() < model.cfg.d_vocab
    model.tokenizer = tokenizer  # as in a HookedTransformer of the user's own
    assert tic.Episodes.from_text(model, prompts, 1, 2).tokens.max() < model.cfg.d_vocab


def test_no_table_of_alibi_is_left_on_the_device_that_a_model_came_from():
    model = loading.load_model(random_model(tiny_config("bloom", {})), CPU, tiny_tokenizer())
    assert all(block.attn.alibi is None for block in model.blocks)
    model(" apple")
    tic.language_model(model, device="cpu")
    assert all(block.attn.alibi is None for block in model.blocks)


def assert_opens_with(lm, opening):
    """The task, a user's text and to_tokens all give the same tokens."""
    prompt = lm.prompt("BD")
    wanted = [opening + tiny_tokenizer().encode(prompt)]
    assert lm.episodes(1, "BD").tokens.tolist() == wanted
    assert tic.Episodes.from_text(lm, [prompt], " yes", " no").tokens.tolist() == wanted
    assert lm.model.to_tokens(prompt).tolist() == wanted


@pytest.mark.parametrize(
    ("family", "adds", "bos_token", "prepend_bos", "opening"),
    [
        ("llama", "$A", "<s>", None, []),
        ("llama", "<s> $A", "<s>", None, [0]),
        ("llama", "$A <s>", "<s>", None, []),
        ("llama", "<s> $A <s>", "<s>", None, [0]),
        ("llama", "<s> $A", None, None, [0]),
        ("llama", "$A", "<s>", True, [0]),
        ("llama", "<s> $A", "<s>", False, []),
        ("qwen2", "<s> $A", "<s>", None, [0]),
        ("gpt2", "$A", "<s>", None, [0]),
        ("gpt2", "$A", None, None, []),
        ("gpt2", "$A", "<s>", False, []),
    ],
)
def test_one_rule_for_the_bos(family, adds, bos_token, prepend_bos, opening):
    mine = random_model(tiny_config(family, WIDE))
    tokenizer = tiny_tokenizer(adds=adds, bos_token=bos_token)
    before = tokenizer.encode(" apple")
    lm = tic.language_model(mine, tokenizer=tokenizer, prepend_bos=prepend_bos, device="cpu")
    assert_opens_with(lm, opening)
    assert tokenizer.encode(" apple") == before


def test_a_hooked_transformer_keeps_its_bos_and_is_copied_to_change_it():
    mine = random_model(tiny_config("llama", WIDE))
    model = loading.load_model(mine, CPU, tiny_tokenizer(adds="<s> $A"))
    assert_opens_with(tic.language_model(model, prepend_bos=False), [])
    assert_opens_with(tic.language_model(model), [0])
    assert tic.language_model(model, prepend_bos=True).model is model
    model.cfg.default_prepend_bos = False
    assert_opens_with(tic.language_model(model), [])


def test_an_opening_that_cannot_be_given_is_refused():
    mine = random_model(tiny_config("llama", WIDE))
    with pytest.raises(InputError, match="needs a tokenizer that has a BOS"):
        tic.language_model(mine, tokenizer=tiny_tokenizer(bos_token=None), prepend_bos=True)
    with pytest.raises(InputError, match="opens a text with several tokens"):
        tic.language_model(mine, tokenizer=tiny_tokenizer(adds="<s> <s> $A"))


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
