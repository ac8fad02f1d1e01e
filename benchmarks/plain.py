"""The same analyses, written with TransformerLens alone in its usual way."""

from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.decomposition import PCA
from transformer_lens import patching


def _margin(logits, episodes):
    return episodes.answers.margin(episodes.at_answer(logits)).mean()


def _zero(z, hook, heads):
    z[:, :, heads] = 0


@torch.no_grad()
def evaluate(run, contexts):
    for chunk in run.episodes(contexts * len(run.task.pairs)).chunks(256):
        run.model(chunk.tokens)


@torch.no_grad()
def head_scores(model, episodes):
    cache = model.run_with_cache(episodes.tokens, names_filter=lambda n: n.endswith("pattern"))[1]
    patterns = cache.stack_activation("pattern")
    previous = patterns.diagonal(-1, -2, -1)[..., episodes.is_label[1:]].mean(dim=(1, 3))
    from_query = patterns[..., -1, :-1]
    to_label = (from_query * episodes.roles["matching_label"][:, None, :-1]).sum(dim=-1)
    elsewhere = (from_query.sum(dim=-1) - to_label) / (from_query.shape[-1] - 1)
    return torch.stack([previous, (to_label - elsewhere).mean(dim=1)], dim=2)


@torch.no_grad()
def patch(model, clean, corrupt, site="z", by=None):
    name = {"z": "out"}.get(site, site)
    function = getattr(patching, f"get_act_patch_attn_head_{name}_{'by' if by else 'all'}_pos")
    cache = model.run_with_cache(clean.tokens)[1]
    metric = partial(_margin, episodes=clean)
    if by is None:
        return function(model, corrupt.tokens, cache, metric)
    # It would take the last axis of vector tokens for their positions.
    sizes = model.cfg.n_layers, clean.tokens.shape[1], model.cfg.n_heads
    places = patching.make_df_from_ranges(sizes, ["layer", "pos", "head"])
    return function(model, corrupt.tokens, cache, metric, index_axis_names=None, index_df=places)


@torch.no_grad()
def ablated(model, episodes, sets):
    """`sets` has, for each condition, the heads to zero by layer."""
    margins = []
    for each in sets:
        hooks = [(f"blocks.{n}.attn.hook_z", partial(_zero, heads=h)) for n, h in each.items()]
        margins.append(_margin(model.run_with_hooks(episodes.tokens, fwd_hooks=hooks), episodes))
    return torch.stack(margins)


def ablate_each(model, episodes):
    heads = [(n, h) for n in range(model.cfg.n_layers) for h in range(model.cfg.n_heads)]
    ablated(model, episodes, [{}, *({layer: [head]} for layer, head in heads)])


def keep_each(model, episodes, beside):
    heads = [(n, h) for n in range(model.cfg.n_layers) for h in range(model.cfg.n_heads)]
    others = [head for head in heads if head not in beside]
    layers = range(model.cfg.n_layers)
    sets = (
        {layer: [h for n, h in others if n == layer and (n, h) != kept] for layer in layers}
        for kept in others
    )
    return ablated(model, episodes, [{}, *sets])[1:]


def measure(model, episodes):
    return ablated(model, episodes, [{}])


@torch.no_grad()
def pca(model, episodes):
    name = f"blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    last = model.run_with_cache(episodes.tokens, names_filter=name)[1][name][:, -1]
    by_pair = pd.DataFrame(last.cpu().numpy()).groupby(np.array(episodes.pairs), sort=False).mean()
    return np.abs(PCA(2).fit_transform(by_pair)[:, 0])


def shapley_values(model, episodes):
    heads = range(model.cfg.n_heads)
    subsets = ([head for head in heads if bits >> head & 1] for bits in range(2 ** len(heads)))
    ablated(model, episodes, ({model.cfg.n_layers - 1: subset} for subset in subsets))


@torch.no_grad()
def patch_paths(model, clean, corrupt):
    """From each head of layer 0 into each input of each head of layer 1."""
    before, after = (model.run_with_cache(each.tokens)[1]["z", 0] for each in (clean, corrupt))
    for sender in range(model.cfg.n_heads):
        change = (after - before)[:, :, sender] @ model.W_O[0, sender]
        for side in "qkv":
            for head, weight in enumerate(getattr(model.blocks[1].attn, f"W_{side.upper()}")):

                def add(values, hook, head=head, read=change @ weight):
                    values[:, :, head] += read

                hooks = [(f"blocks.1.attn.hook_{side}", add)]
                _margin(model.run_with_hooks(clean.tokens, fwd_hooks=hooks), clean)


@torch.no_grad()
def direct_attribution(model, episodes):
    cache = model.run_with_cache(episodes.tokens)[1]
    return cache.stack_head_results(pos_slice=-1) @ model.W_U


def composition_scores(model):
    return [model.all_composition_scores(side) for side in "QKV"]
