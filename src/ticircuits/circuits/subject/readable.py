"""Whether a model can read some episodes."""

from ticircuits.circuits.subject.anatomy import Anatomy
from ticircuits.errors import InputError
from ticircuits.tasks import Episodes, TaskEpisodes


def require_readable(anatomy: Anatomy, episodes: Episodes) -> None:
    ours, theirs = anatomy.model.tokenizer, episodes.tokenizer
    if theirs is not None and theirs is not ours:
        if ours is None or ours.get_vocab() != theirs.get_vocab():
            raise InputError("These episodes are text in the tokens of another model.")
    elif isinstance(episodes, TaskEpisodes):
        anatomy.description.require_own(episodes.origin)
    if (classes := episodes.answers.classes) is not None and classes.max() >= anatomy.d_out:
        raise InputError(f"These episodes name output {classes.max()} of {anatomy.d_out}.")
    if anatomy.has_stock_entry:
        _require_size(anatomy, episodes)
    if not episodes.tokens.is_floating_point():
        _require_known_padding(anatomy, episodes)


def _require_size(anatomy: Anatomy, episodes: Episodes) -> None:
    tokens, cfg = episodes.tokens, anatomy.cfg
    if tokens.is_floating_point() and tokens.shape[2] != cfg.d_model:
        raise InputError(f"This model reads tokens {cfg.d_model} wide, not {tokens.shape[2]}.")
    if not tokens.is_floating_point() and tokens.max() >= cfg.d_vocab:
        raise InputError(f"These episodes hold token {tokens.max()} of {cfg.d_vocab}.")
    if tokens.shape[1] > cfg.n_ctx:
        raise InputError(f"Got {tokens.shape[1]} tokens; the model has {cfg.n_ctx} positions.")


def _require_known_padding(anatomy: Anatomy, episodes: Episodes) -> None:
    if anatomy.cfg.attention_dir != "causal" and not episodes.real_tokens.all():
        raise InputError(
            "TransformerLens hides padding only under causal attention, and this model's is "
            f"{anatomy.cfg.attention_dir}. Analyse the episodes of each length apart."
        )
    tokenizer = anatomy.model.tokenizer
    if episodes.attention_mask is not None or getattr(tokenizer, "pad_token_id", None) is None:
        return
    is_pad = episodes.tokens == tokenizer.pad_token_id
    # Where the same token also opens a text, one of them at the start is no padding.
    n_opening = 2 if tokenizer.pad_token_id == tokenizer.bos_token_id else 1
    if is_pad[:, -1].any() or is_pad[:, :n_opening].all(dim=1).any():
        raise InputError(
            "Some of these episodes begin or end with the model's padding token, and there is no "
            "attention_mask. Give one, or use Episodes.from_text."
        )
