"""What a transformers config means to TransformerLens, for each family that it can compute.

TransformerLens's own reading goes by a model's name, and drops some windows and rotary scalings.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from transformer_lens import HookedTransformerConfig
from transformer_lens.pretrained import weight_conversions as lens
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ticircuits.errors import InputError

Options = dict[str, Any]
_FULL, _SLIDING = "full_attention", "sliding_attention"


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    convert: Callable  # from transformers' model to TransformerLens's names and shapes
    read: Callable[[Any], Options]  # from transformers' config to TransformerLens's options
    fixed: Options = field(default_factory=dict)  # options that it computes at one value only


def _require(is_computed: bool, what: str) -> None:
    if not is_computed:
        raise InputError(f"TransformerLens cannot compute {what}.")


def _windows(size: int | None, layer_types: list[str]) -> Options:
    _require(set(layer_types) <= {_FULL, _SLIDING}, f"the layer_types {sorted(set(layer_types))}")
    if size is None or _SLIDING not in layer_types:
        return {}
    kinds = ["local" if kind == _SLIDING else "global" for kind in layer_types]
    return {"use_local_attn": True, "window_size": size, "attn_types": kinds}


def _yarn(config: Any, rope: Options) -> Options:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    layer_type = _FULL if _FULL in config.rope_parameters else None
    _, attention_factor = ROPE_INIT_FUNCTIONS["yarn"](config, layer_type=layer_type)
    return {
        "use_yarn_rope": True,
        "yarn_factor": rope["factor"],
        "yarn_attention_factor": attention_factor,
        "yarn_beta_fast": rope.get("beta_fast") or 32.0,
        "yarn_beta_slow": rope.get("beta_slow") or 1.0,
        "yarn_original_max_position_embeddings": rope["original_max_position_embeddings"],
        "yarn_truncate": rope.get("truncate", True),
    }


def _scaling(config: Any, rope: Options) -> Options:
    match rope["rope_type"]:
        case "default" | "dynamic":  # which are the same up to the model's last position
            return {}
        case "linear":
            return {"rotary_scaling_factor": rope["factor"]}
        case "yarn":
            return _yarn(config, rope)
        case "llama3":
            return {
                "use_NTK_by_parts_rope": True,
                "NTK_by_parts_factor": rope["factor"],
                "NTK_by_parts_low_freq_factor": rope["low_freq_factor"],
                "NTK_by_parts_high_freq_factor": rope["high_freq_factor"],
                "NTK_original_ctx_len": rope["original_max_position_embeddings"],
            }
    raise InputError(f"TransformerLens cannot compute rope_type={rope['rope_type']!r}.")


def _rotary(config: Any, has_windows: bool = False) -> Options:
    """Layers with a window may have rotary parameters of their own."""
    rope = config.rope_parameters.get(_FULL, config.rope_parameters)
    options = {"positional_embedding_type": "rotary", "rotary_base": rope["rope_theta"]}
    if has_windows:
        local = config.rope_parameters.get(_SLIDING, rope)
        # TransformerLens applies "linear" to no layer with a window, and "llama3" to all.
        is_shared = local == rope and rope["rope_type"] != "linear"
        is_unscaled = local["rope_type"] == "default" and rope["rope_type"] != "llama3"
        _require(is_shared or is_unscaled, f"a window with the rope_parameters {local}")
        options["rotary_base_local"] = local["rope_theta"]
        options["yarn_global_attn_only"] = not is_shared
    return options | _scaling(config, rope)


def _d_head(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _rotated_part(config: Any) -> Options:
    share = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return {"rotary_dim": int(_d_head(config) * share)}


def _gpt(config: Any, d_mlp: int | None) -> Options:
    return {
        "d_mlp": d_mlp or 4 * config.hidden_size,
        "act_fn": config.activation_function,
        "eps": getattr(config, "layer_norm_epsilon", 1e-5),
    }


def _gpt2(config: Any) -> Options:
    return _gpt(config, config.n_inner) | {
        "use_attn_scale": config.scale_attn_weights,
        "scale_attn_by_inverse_layer_idx": config.scale_attn_by_inverse_layer_idx,
    }


def _gpt_neo(config: Any) -> Options:
    layer_types = [_SLIDING if kind == "local" else _FULL for kind in config.attention_layers]
    windows = _windows(config.window_size, layer_types)
    return _gpt(config, config.intermediate_size) | windows | {"use_attn_scale": False}


def _gptj(config: Any) -> Options:
    return _gpt(config, config.n_inner) | {
        "parallel_attn_mlp": True,
        "positional_embedding_type": "rotary",
        "rotary_dim": config.rotary_dim,
        "rotary_adjacent_pairs": True,
    }


def _opt(config: Any) -> Options:
    _require(config.word_embed_proj_dim == config.hidden_size, "a word_embed_proj_dim of its own")
    return _gpt(config, config.ffn_dim)


def _bloom(config: Any) -> Options:
    _require(config.n_head.bit_count() == 1, f"ALiBi for {config.n_head} heads, no power of two")
    return {
        "n_ctx": 2048,  # as it was trained; its config gives no length
        "d_mlp": 4 * config.hidden_size,
        "act_fn": "gelu_fast",
        "eps": config.layer_norm_epsilon,
        "post_embedding_ln": True,
        "positional_embedding_type": "alibi",
    }


def _neox(config: Any) -> Options:
    return {
        **_rotary(config),
        **_rotated_part(config),
        "d_mlp": config.intermediate_size,
        "act_fn": config.hidden_act,
        "eps": config.layer_norm_eps,
        "parallel_attn_mlp": getattr(config, "use_parallel_residual", True),
    }


def _require_own_keys(config: Any) -> None:
    is_shared = config.num_key_value_heads != config.num_attention_heads
    _require(not is_shared, "fewer num_key_value_heads than heads in this family")


def _phi(config: Any) -> Options:
    _require_own_keys(config)
    return _neox(config)


def _olmo(config: Any) -> Options:
    _require_own_keys(config)
    return _rotary(config) | {
        "d_mlp": config.intermediate_size,
        "act_fn": config.hidden_act,
        "gated_mlp": True,
        "clip_qkv": config.clip_qkv,
    }


def _llama(config: Any, layer_types: list[str] | None = None) -> Options:
    windows = _windows(config.sliding_window, layer_types) if layer_types else {}
    return {
        **windows,
        **_rotary(config, bool(windows)),
        "d_head": _d_head(config),
        "n_key_value_heads": config.num_key_value_heads,
        "d_mlp": config.intermediate_size,
        "act_fn": getattr(config, "hidden_activation", None) or config.hidden_act,
        "gated_mlp": True,
        "normalization_type": "RMS",
        "final_rms": True,
        "eps": config.rms_norm_eps,
    }


def _mistral(config: Any) -> Options:
    return _llama(config, [_SLIDING] * config.num_hidden_layers)


def _phi3(config: Any) -> Options:
    return _mistral(config) | _rotated_part(config)


def _by_layer(config: Any) -> Options:
    return _llama(config, config.layer_types)


def _qwen3(config: Any) -> Options:
    return _by_layer(config) | {"use_qk_norm": True}


def _apertus(config: Any) -> Options:
    return _llama(config) | {"use_qk_norm": True, "gated_mlp": False}


def _gemma2(config: Any) -> Options:
    return _by_layer(config) | {
        "use_normalization_before_and_after": True,
        "attn_scale": config.query_pre_attn_scalar**0.5,
        "attn_scores_soft_cap": config.attn_logit_softcapping or -1.0,
        "output_logits_soft_cap": config.final_logit_softcapping or -1.0,
    }


def _gemma3(config: Any) -> Options:
    return _gemma2(config) | {"use_qk_norm": True}


def _experts(config: Any) -> Options:
    return {
        "num_experts": config.num_local_experts,
        "experts_per_token": config.num_experts_per_tok,
    }


def _mixtral(config: Any) -> Options:
    return _mistral(config) | _experts(config) | {"norm_topk_prob": True}


def _olmoe(config: Any) -> Options:
    own = {"norm_topk_prob": config.norm_topk_prob, "clip_qkv": config.clip_qkv}
    return _llama(config) | _experts(config) | own


def _gpt_oss(config: Any) -> Options:
    return _by_layer(config) | _experts(config) | {"use_attention_sinks": True}


_NO_BIAS = {"attention_bias": False}
_OPT = {
    "do_layer_norm_before": True,
    "enable_bias": True,
    "layer_norm_elementwise_affine": True,
    "_remove_final_layer_norm": False,
}
_BLOOM = {"apply_residual_connection_post_layernorm": False}
_GPT_OSS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}
_GEMMA3 = _NO_BIAS | {"attn_logit_softcapping": None, "final_logit_softcapping": None}
FAMILIES = {
    "apertus": Family(lens.convert_apertus_weights, _apertus, _NO_BIAS),
    "bloom": Family(lens.convert_bloom_weights, _bloom, _BLOOM),
    "gemma": Family(lens.convert_gemma_weights, _llama, _NO_BIAS),
    "gemma2": Family(lens.convert_gemma_weights, _gemma2, _NO_BIAS),
    "gemma3_text": Family(lens.convert_gemma_weights, _gemma3, _GEMMA3),
    "gpt2": Family(lens.convert_gpt2_weights, _gpt2),
    "gpt_neo": Family(lens.convert_neo_weights, _gpt_neo),
    "gpt_neox": Family(lens.convert_neox_weights, _neox, {"attention_bias": True}),
    "gpt_oss": Family(lens.convert_gpt_oss_weights, _gpt_oss, _GPT_OSS),
    "gptj": Family(lens.convert_gptj_weights, _gptj),
    "llama": Family(lens.convert_llama_weights, _llama, _NO_BIAS | {"mlp_bias": False}),
    "mistral": Family(lens.convert_mistral_weights, _mistral),
    "mixtral": Family(lens.convert_mixtral_weights, _mixtral),
    "olmo": Family(lens.convert_olmo_weights, _olmo, _NO_BIAS),
    "olmo2": Family(lens.convert_olmo3_weights, _llama, _NO_BIAS),
    "olmo3": Family(lens.convert_olmo3_weights, _by_layer, _NO_BIAS),
    "olmoe": Family(lens.convert_olmoe_weights, _olmoe, _NO_BIAS),
    "opt": Family(lens.convert_opt_weights, _opt, _OPT),
    "phi": Family(lens.convert_phi_weights, _phi, {"qk_layernorm": False}),
    "phi3": Family(lens.convert_phi3_weights, _phi3),
    "qwen2": Family(lens.convert_qwen2_weights, _by_layer),
    "qwen3": Family(lens.convert_qwen3_weights, _qwen3, _NO_BIAS),
}
_CAUSAL = {"is_causal": True, "use_bidirectional_attention": False}


def translate(config: Any) -> tuple[Family, HookedTransformerConfig]:
    """Whatever TransformerLens would compute differently is refused, by the option's name."""
    _require(getattr(config, "quantization_config", None) is None, "quantised weights")
    text = config.get_text_config()
    if text.model_type not in FAMILIES or config.model_type not in (text.model_type, "gemma3"):
        raise InputError(
            f"It is of the family {config.model_type!r}. These load: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[text.model_type]
    for option, value in (_CAUSAL | family.fixed).items():
        given = getattr(text, option, None)
        _require(given in (None, value), f"{option}={given} in this family")
    sizes = {
        "n_layers": text.num_hidden_layers,
        "n_heads": text.num_attention_heads,
        "d_model": text.hidden_size,
        "d_head": text.hidden_size // text.num_attention_heads,
        "d_vocab": text.vocab_size,
        "n_ctx": getattr(text, "max_position_embeddings", None),
    }
    return family, HookedTransformerConfig(
        **sizes | family.read(text),
        # TransformerLens places some norms by this name.
        original_architecture=MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text.model_type],
        init_weights=False,
        device="cpu",
    )
