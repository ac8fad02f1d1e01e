"""Random models, episodes and hooks, for the property tests."""

from contextlib import ExitStack, contextmanager

import torch
from helpers import stock, untrained
from hypothesis import strategies as st

import ticircuits as tic
from ticircuits import circuits

MLPS = {"attn_only": False, "act_fn": "gelu_new", "d_mlp": 10}
ROTARY = {"positional_embedding_type": "rotary", "normalization_type": "RMS"}
COVERED = [
    {},
    {"n_layers": 1},
    {"n_layers": 3, "normalization_type": "LNPre"},
    {**MLPS, "normalization_type": "LN"},
    {**MLPS, "normalization_type": "LNPre", "n_layers": 3, "d_vocab": 300},
    {**MLPS, "normalization_type": "LN", "parallel_attn_mlp": True, "d_vocab": 300},
    {**MLPS, **ROTARY, "gated_mlp": True, "n_key_value_heads": 2},
    {**ROTARY, "rotary_dim": 2, "scale_attn_by_inverse_layer_idx": True},
    {"positional_embedding_type": "shortformer", "normalization_type": "LNPre"},
    {"n_key_value_heads": 1, "use_attn_scale": False},
]
# These have an option that no shortcut covers.
UNCOVERED = [
    {"use_local_attn": True, "window_size": 3, "attn_types": ["local", "global"]},
    {"clip_qkv": 0.7},
    {"attn_scores_soft_cap": 0.5, "output_logits_soft_cap": 2.0},
    {**MLPS, **ROTARY, "use_normalization_before_and_after": True},
    {**MLPS, **ROTARY, "original_architecture": "Olmo2ForCausalLM", "d_model": 16},
    {**ROTARY, "use_qk_norm": True},
]
FAMILIES = COVERED + UNCOVERED
RUNS = [
    ("icl", {}),
    ("icl", {"mlp": True, "layer_norm": True}),
    ("icl", {"n_layers": 3, "random_offset": True}),
    ("icl", {"attention": "linear", "layout": "joined", "mask": "context"}),
    ("icl", {"mask": "context"}),
    ("iwl", {}),
    ("classification", {}),
]
POINTS = [*(f"attn.hook_{site}" for site in ("q", "k", "v", "z", "pattern", "attn_scores"))]
POINTS += ["hook_resid_pre", "hook_attn_out", "hook_resid_post", "hook_resid_mid", "hook_mlp_out"]
POINTS += ["mlp.hook_pre", "mlp.hook_post", "hook_embed", "hook_pos_embed"]


def _tokens_axis(hook):
    return 2 if hook.name.endswith(("pattern", "scores")) else 1


def squash(values, hook):
    return values.tanh().where(values.isfinite(), values)


def in_place(values, hook):
    values[..., 0] *= 0.5


def only_when_large(values, hook):
    return values.where(values < 0.6, 0.1 * values)


def mix_heads(values, hook):
    """It treats each token alone, and not each head."""
    axis = 3 - _tokens_axis(hook)
    return values if hook.name.endswith("scores") else (values + values.roll(1, axis)) / 2


def last_three_tokens(values, hook):
    values = values.clone()
    values.narrow(_tokens_axis(hook), -3, 3).mul_(0.2)
    return values


def from_the_token_before(values, hook):
    return values if _tokens_axis(hook) == 2 else values + 0.5 * values.roll(1, 1)


def watch(values, hook):
    pass


TOKENWISE = [squash, in_place, only_when_large, mix_heads, watch]
OTHERS = [last_three_tokens, from_the_token_before]
seeds = st.integers(0, 2**16)


def padded(rows, side, width=8):
    tokens, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for number, row in enumerate(rows):
        at = slice(len(row)) if side == "right" else slice(width - len(row), width)
        tokens[number, at], mask[number, at] = row, 1
    return tokens, mask


def text_pair(seed, side="right", are_even=False, differ_from=2, shared=0):
    """Clean and corrupt episodes. Each length occurs twice, so that every episode has a donor.

    The corrupt ones have answers of their own.
    """
    random = torch.Generator().manual_seed(seed)
    lengths = [8] * 8 if are_even else torch.randint(5, 9, (4,), generator=random).tolist() * 2
    both = torch.randint(20, (2, 8, 8), generator=random)
    both[0, :, :shared] = both[0, 0, :shared]
    both[1, :, :differ_from] = both[0, :, :differ_from]
    pair = []
    for rows, targets in zip(both, [torch.arange(8), torch.arange(8).flip(0) + 2], strict=True):
        tokens, mask = padded([row[:n] for row, n in zip(rows, lengths, strict=True)], side)
        roles = {"matching_label": mask.argmax(dim=1) + 2}
        pair.append(tic.Episodes(tokens, targets, roles, foils=targets + 9, attention_mask=mask))
    return pair


@st.composite
def stock_cases(draw, families=FAMILIES):
    model = stock(**draw(st.sampled_from(families)))
    sides, starts = st.sampled_from(["left", "right"]), st.integers(0, 4)
    return model, *text_pair(*map(draw, (seeds, sides, st.booleans(), starts, st.integers(0, 6))))


@st.composite
def runs(draw):
    name, changes = draw(st.sampled_from(RUNS))
    run = untrained(name, seed=draw(st.integers(0, 9)), **changes)
    run.model.to(torch.float64, print_details=False)
    return run


@st.composite
def task_cases(draw):
    run = draw(runs())
    clean = run.episodes(6, "adjacent", seed=draw(seeds), source="context")
    corrupt = draw(st.sampled_from([circuits.flip_links, circuits.reverse_query]))
    return run.model, clean, corrupt(clean)


@st.composite
def learner_cases(draw):
    def encode(examples, labels, queries):
        context = torch.cat([examples, (labels[..., None] > 0) + 18], dim=2)
        return torch.cat([context.flatten(1), queries], dim=1)

    model = stock(**draw(st.sampled_from(COVERED)), n_ctx=14)
    items, parts = torch.arange(12)[:, None], ("pair", "pair", "label")
    mine = tic.learner(model, encode, items=items, parts=parts, answers=(19, 18))
    clean = mine.episodes(6, "adjacent", seed=draw(seeds), n_items=3)
    return model, clean, circuits.flip_links(clean)


def hook_plans(points=POINTS, functions=TOKENWISE + OTHERS, declared=(False, True)):
    """Each is a layer, a point, a function, and whether it is declared."""
    parts = map(st.sampled_from, (range(3), points, functions, declared))
    return st.lists(st.tuples(*parts), max_size=2)


def hooks_of(model, plans):
    """Those that this model has a point for."""
    hooks = []
    for layer, point, function, is_declared in plans:
        name = point if "embed" in point else f"blocks.{layer % model.cfg.n_layers}.{point}"
        # A block without an MLP still has a hook_mlp_out, which never fires.
        if name in model.hook_dict and not (model.cfg.attn_only and "mlp" in point):
            is_declared = is_declared and function in TOKENWISE
            hooks.append((name, tic.tokenwise(function) if is_declared else function))
    return hooks


ablations = st.none() | st.tuples(
    st.sampled_from(["zero", "mean", "resample"]),
    st.sampled_from([None, "query", "matching_label"]),
    st.integers(0, 2),
)


@contextmanager
def changed(model, plans, ablation, reference):
    with ExitStack() as undo:
        undo.enter_context(model.hooks(hooks_of(model, plans)))
        if ablation:
            method, role, layer = ablation
            heads, reference = [(layer % model.cfg.n_layers, 1)], reference * (method != "zero")
            undo.enter_context(circuits.ablate(model, heads, method, *reference, role=role))
        yield
