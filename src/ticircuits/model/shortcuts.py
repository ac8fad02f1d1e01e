"""The one decision on shortcuts: each is taken only where it is right by construction.

That is where every module, option and hook of the model is on a list that its formulas cover.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformer_lens import HookedTransformer, components
from transformer_lens.components.mlps.gated_mlp import GatedMLP
from transformer_lens.components.mlps.mlp import MLP
from transformer_lens.hook_points import HookPoint
from transformer_lens.utilities import TypedModuleList
from transformer_lens.utilities.architectures import POST_NORM_ARCHITECTURES

from ticircuits.model.attention import VariantAttention, is_variant
from ticircuits.model.hook_points import Declared, has_hooks, hooks_on
from ticircuits.model.transformer import ContentEmbed, OneHotPosition, Transformer

_LOG = logging.getLogger("ticircuits")
_PLAIN = ContextVar("plain", default=False)


@contextmanager
def plain_passes() -> Iterator[None]:
    """Inside this `with` block every shortcut is off, and each number is from the model's own pass.

    The logger "ticircuits" says at the level INFO which route runs, and why.

    Returns:
        A context manager.

    Examples:
        >>> with tic.plain_passes():
        ...     round(circuits.measure(model, episodes), 1)
        1.0
    """
    token = _PLAIN.set(True)
    try:
        yield
    finally:
        _PLAIN.reset(token)


def passes_are_plain() -> bool:
    """For work that is handed to another process."""
    return _PLAIN.get()


@dataclasses.dataclass(frozen=True, eq=False)
class Shortcut:
    name: str
    modules: Mapping[str, tuple[type, ...]]  # by the name that a module has in its parent
    options: frozenset[str]  # of the model's cfg, which may differ from their defaults
    zeros: tuple[str, ...] = ()  # parameters of attention that it leaves out
    positions: tuple[str, ...] = ("standard",)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_NORMS = (components.LayerNorm, components.LayerNormPre, components.RMSNorm, components.RMSNormPre)
_EVERY_MODEL: dict[str, tuple[type, ...]] = {
    "blocks": (nn.ModuleList, TypedModuleList),
    "block": (components.TransformerBlock,),
    "hook": (HookPoint,),
    "unembed": (components.Unembed,),
    **dict.fromkeys(("ln", "ln1", "ln2", "ln_final"), (*_NORMS, nn.Identity)),
}
# Sizes, names, and options that only choose among the modules or say how they were first filled.
_PLAIN_OPTIONS = _words("""
    d_model d_head n_layers n_ctx n_heads d_mlp d_vocab d_vocab_out n_params device dtype seed eps
    model_name tokenizer_name original_architecture from_checkpoint checkpoint_index attn_only
    checkpoint_label_type checkpoint_value init_mode init_weights initializer_range act_fn
    normalization_type default_prepend_bos tokenizer_prepends_bos attn_scale use_attn_result
    use_split_qkv_input use_attn_in use_hook_mlp_in use_hook_tokens trust_remote_code
""")
_OTHER_FAMILIES = _words("""
    positional_embedding_type n_key_value_heads ungroup_grouped_query_attention gated_mlp
    parallel_attn_mlp uses_rms_norm final_rms layer_norm_folding tie_word_embeddings use_attn_scale
    scale_attn_by_inverse_layer_idx post_embedding_ln rotary_dim rotary_base rotary_adjacent_pairs
    use_NTK_by_parts_rope NTK_by_parts_low_freq_factor NTK_by_parts_high_freq_factor
    NTK_by_parts_factor NTK_original_ctx_len
""")
# Those at which a shortcut runs declared hooks.
_HOOK_POINTS = _words("""
    hook_embed hook_pos_embed hook_resid_pre hook_q hook_k hook_v hook_pattern hook_z
    hook_attn_out hook_resid_mid hook_mlp_out hook_resid_post hook_pre hook_post
""")

SHARED_CONTEXT = Shortcut(
    "one pass for all the queries of a context",
    _EVERY_MODEL
    | {
        "": (Transformer,),
        "embed": (ContentEmbed,),
        "pos_embed": (OneHotPosition,),
        "attn": (components.Attention, VariantAttention),
        "mlp": (MLP,),
    },
    _PLAIN_OPTIONS,
    zeros=("b_Q", "b_K", "b_V", "b_O"),
)
ONLY_WHAT_CHANGES = Shortcut(
    "only the layers and tokens that a change can reach",
    _EVERY_MODEL
    | {
        "": (HookedTransformer, Transformer),
        "embed": (components.Embed, ContentEmbed),
        "pos_embed": (components.PosEmbed, OneHotPosition),
        "attn": (components.Attention, components.GroupedQueryAttention),
        "mlp": (MLP, GatedMLP),
    },
    _PLAIN_OPTIONS | _OTHER_FAMILIES,
    positions=("standard", "shortformer", "rotary"),
)


def _option_obstacles(cfg: Any, shortcut: Shortcut) -> Iterator[str]:
    for option in dataclasses.fields(cfg):
        if option.name not in shortcut.options and getattr(cfg, option.name) != option.default:
            yield f"its option {option.name} is set"
    if cfg.original_architecture in (*POST_NORM_ARCHITECTURES, "OlmoeForCausalLM"):
        yield "it normalises across heads"
    if cfg.positional_embedding_type not in shortcut.positions:
        yield f"its positions are {cfg.positional_embedding_type}"
    if cfg.is_layer_norm_activation():
        yield "its MLPs hold a norm"


@cache
def _methods(kind: type) -> frozenset[str]:
    return frozenset(name for name in dir(kind) if callable(getattr(kind, name, None)))


def _module_obstacles(path: str, module: Any, shortcut: Shortcut) -> Iterator[str]:
    name = path.rpartition(".")[2]
    kind: type = type(module)
    place = "block" if name.isdigit() else "hook" if name.startswith("hook_") else name
    if kind not in shortcut.modules.get(place, ()):
        yield f"{path or 'it'} is a {kind.__name__}"
    elif not _methods(kind).isdisjoint(vars(module)):
        yield f"a method of {path or 'it'} was replaced"
    elif place == "attn":
        if module.attn_type != "global" or module._attention_dir_override:
            yield f"{path} has a mask of its own"
        if any(getattr(module, bias).any() for bias in shortcut.zeros):
            yield f"{path} has biases"
        if shortcut.zeros and module.attn_scale != module.cfg.d_head**0.5:
            yield f"{path} has a scale of its own"
    for hook in hooks_on(module):
        if not isinstance(hook, Declared):
            yield f"a hook on {path or 'it'} is not declared with tic.tokenwise"
        elif name not in _HOOK_POINTS or not module._forward_hooks:
            yield f"{path or 'it'} has a hook"


def _mismatches(model: HookedTransformer) -> Iterator[str]:
    """The formulas read the model's settings, and its own pass reads those of its parts."""
    if len(model.blocks) != model.cfg.n_layers:
        yield "its blocks are not those of its cfg"
    if isinstance(model, Transformer):
        for block in model.blocks:
            if isinstance(block.attn, VariantAttention) != is_variant(model.settings):
                yield "its attention is not that of its settings"


def _obstacles(model: HookedTransformer, shortcut: Shortcut) -> Iterator[str]:
    if _PLAIN.get():
        yield "tic.plain_passes() is on"
    everywhere = torch.nn.modules.module
    if everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks:
        yield "a hook is registered on every module"
    for path, module in model.named_modules(remove_duplicate=False):
        yield from _module_obstacles(path, module, shortcut)
        for name in vars(module).keys() & {"cfg", "layout", "settings"}:
            if vars(module)[name] is not vars(model).get(name):
                yield f"{path} has its own {name}"
    yield from _option_obstacles(model.cfg, shortcut)
    yield from _mismatches(model)


_AGREED: WeakKeyDictionary[nn.Module, set[Shortcut]] = WeakKeyDictionary()


def allows(model: HookedTransformer, shortcut: Shortcut, agrees: Callable[[], bool]) -> bool:
    """Whether to take a shortcut, which the log then says.

    `agrees` compares a few of its numbers with the model's own. That is only a backstop, against
    a hook that was declared wrongly or a change in a library, so it is asked once of a bare model.
    """
    obstacle = next(_obstacles(model, shortcut), None)
    if obstacle is not None:
        _LOG.info("The model's own pass runs, not %s: %s.", shortcut.name, obstacle)
        return False
    agreed = set() if has_hooks(model) else _AGREED.setdefault(model, set())
    if shortcut not in agreed and not agrees():
        _LOG.warning("The model's own pass runs, since %s gave other numbers.", shortcut.name)
        return False
    agreed.add(shortcut)
    _LOG.info("Running %s: the formulas cover the whole model.", shortcut.name)
    return True
