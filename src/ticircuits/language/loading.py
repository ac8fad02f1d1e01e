"""A causal language model from the hub, a folder or transformers, as a `HookedTransformer`."""

import copy
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
import transformers
from transformer_lens import HookedTransformer
from transformer_lens.model_bridge import TransformerBridge

from ticircuits.errors import InputError
from ticircuits.language.copying import float_copy
from ticircuits.language.families import translate
from ticircuits.language.weights import with_weights
from ticircuits.model.precision import agree

# In float32: transformers' copy, TransformerLens's, and room for embeddings that were tied.
_BYTES_A_PARAMETER = 4 * 3


def _free_bytes() -> int:
    """A container's limit can be far below what its machine has."""
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().available, int(stated) if stated.isdigit() else 2**62)


def _require_room(n_parameters: int, device: torch.device) -> None:
    needs = [("memory", n_parameters * _BYTES_A_PARAMETER, _free_bytes())]
    if device.type == "cuda":
        needs.append(("GPU memory", n_parameters * 5, torch.cuda.mem_get_info(device)[0]))
    for kind, needed, free in needs:
        if needed > free:
            raise InputError(
                f"It has {n_parameters:,} parameters and needs about {needed / 2**30:.1f} GB "
                f"of {kind} to load. {free / 2**30:.1f} GB are free."
            )


def _tokenizer(given: Any, revision: str | None, d_vocab: int) -> Any:
    if isinstance(given, str | Path):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            given, revision=revision, trust_remote_code=False
        )
    elif isinstance(given, transformers.PreTrainedTokenizerBase):
        tokenizer = copy.deepcopy(given)
    else:
        raise InputError("Give its transformers tokenizer too, as tokenizer=.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise InputError("It has no tokenizer. Give one, as tokenizer=.")
    if tokenizer.vocab_size > d_vocab:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model {d_vocab:,}."
        )
    fillers = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    tokenizer.pad_token_id = next(token for token in fillers if token in range(d_vocab))
    tokenizer.padding_side = "right"
    return tokenizer


def _adds_bos(tokenizer: Any) -> bool:
    """Whether it opens a text with a token of its own. From here on it closes none with one."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    is_added = encoded["special_tokens_mask"]
    if is_added[:2] == [1, 1]:
        raise InputError("Its tokenizer opens a text with several tokens, and one BOS is the most.")
    adds_bos = is_added[:1] == [1]
    if adds_bos:
        tokenizer.bos_token_id = encoded["input_ids"][0]
    if any(is_added[1:]):  # the model would answer after an EOS
        tokenizer.add_bos_token = adds_bos
        tokenizer.add_eos_token = False
    return adds_bos


def _read(kind: Any, name: str, config: Any, revision: str | None) -> Any:
    """transformers' model in float32."""
    # Else, where safetensors are missing, a service is asked to open a pull request that adds them.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        model, report = kind.from_pretrained(
            name,
            revision=revision or "main",
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            generation_config=transformers.GenerationConfig(),  # so that none is fetched
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"Its checkpoint leaves {len(missing)} of its weights unfilled, such as {missing[0]}."
        )
    return model


def _converted(
    source: Any, device: torch.device, tokenizer: Any, revision: str | None
) -> HookedTransformer:
    is_name, is_bridge = isinstance(source, str), isinstance(source, TransformerBridge)
    if revision is not None and (not is_name or Path(source).is_dir()):
        raise InputError("revision is for a model that is given by its name on the hub.")
    held = source.original_model if is_bridge else source
    if is_name:
        config = transformers.AutoConfig.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
    elif isinstance(held, transformers.PreTrainedModel):
        config = copy.deepcopy(held.config)
        config.dtype = torch.float32  # saving leaves a string here, which Apertus cannot take
    else:
        raise InputError("Give a name on the hub, a folder, or a model from transformers.")
    family, cfg = translate(config)

    if tokenizer is None:
        tokenizer = _tokenizer(getattr(source, "tokenizer", source), revision, cfg.d_vocab)
    else:
        tokenizer = _tokenizer(tokenizer, None, cfg.d_vocab)
    cfg.tokenizer_prepends_bos = _adds_bos(tokenizer)
    # Published circuits of GPT-2 were found with the BOS that TransformerLens gives it.
    usual = cfg.tokenizer_prepends_bos or config.model_type == "gpt2"
    # A bridge has made its tokenizer add a BOS, so only its own setting tells.
    cfg.default_prepend_bos = source.cfg.default_prepend_bos if is_bridge else usual

    with torch.device("meta"):
        plain = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)](copy.deepcopy(config))
    _require_room(plain.num_parameters(), device)
    original = (
        _read(type(plain), source, config, revision) if is_name else float_copy(source, plain)
    )
    original.set_attn_implementation("eager")  # the others leave out a cap on attention scores
    weights = family.convert(original, cfg)
    if (bias := original.get_output_embeddings().bias) is not None:
        weights["unembed.b_U"] = bias
    model = with_weights(cfg, weights)
    model.tokenizer = tokenizer

    # A backstop, for an option that a later transformers adds, or one that a user set by hand.
    # A model in 16 bits may have rounded its rotary frequencies, which TransformerLens has whole.
    tolerance = 1e-3 if is_name else max(1e-3, 4 * torch.finfo(held.dtype).eps)
    tokens = torch.arange(min(24, cfg.n_ctx))[None] % cfg.d_vocab
    if not agree(model(tokens).log_softmax(-1), original(tokens).logits.log_softmax(-1), tolerance):
        raise InputError("TransformerLens does not reproduce its outputs.")
    return model


def with_bos(model: HookedTransformer, prepend_bos: bool) -> HookedTransformer:
    """The model itself if it has this rule already, and otherwise a copy that has."""
    if prepend_bos and getattr(model.tokenizer, "bos_token", None) is None:
        raise InputError("prepend_bos=True needs a tokenizer that has a BOS token.")
    if model.tokenizer is None or prepend_bos == model.cfg.default_prepend_bos:
        return model
    model = copy.deepcopy(model)
    # The tokenizer adds it, since a BOS that is added as text can change the first word's token.
    model.tokenizer.add_bos_token = prepend_bos
    model.cfg.default_prepend_bos = model.cfg.tokenizer_prepends_bos = prepend_bos
    return model


def moved(model: HookedTransformer, device: torch.device) -> HookedTransformer:
    if model.cfg.positional_embedding_type == "alibi":
        for block in model.blocks:
            block.attn.alibi = None  # `to` would leave this table behind; the next pass makes it
    return model.to(str(device), print_details=False)


@torch.no_grad()
def load_model(
    source: Any, device: torch.device, tokenizer: Any = None, revision: str | None = None
) -> HookedTransformer:
    """`source` is a name on the hub, a folder, a bridge, or a transformers model.

    The model, config and tokenizer that are passed in stay as they were.
    """
    if isinstance(source, str | Path):
        name = source = os.path.expanduser(source)  # noqa: PTH111 (a hub's name is no Path)
    else:
        name = getattr(source, "name_or_path", "") or type(source).__name__
    try:
        model = _converted(source, device, tokenizer, revision)
    except InputError as error:
        raise InputError(f"Cannot load {name}. {error}") from None
    except Exception as error:  # the hub's client and the two libraries share no base class
        why = str(error).strip().split("\n")[0][:300]
        raise InputError(
            f"Cannot load {name}. It must be a causal language model from transformers, "
            f"with safetensors weights and no code of its own. {type(error).__name__}: {why}"
        ) from None
    model.cfg.model_name = name
    return moved(model, device)
