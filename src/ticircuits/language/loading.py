"""A causal language model from the hub, a folder or transformers, as a `HookedTransformer`."""

import copy
import os
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from transformer_lens import HookedTransformer

from ticircuits.errors import InputError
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


def _tokenizer(given: Any, revision: str | None) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(given, str | Path):
        tokenizer = AutoTokenizer.from_pretrained(given, revision=revision, trust_remote_code=False)
    elif isinstance(given, PreTrainedTokenizerBase):
        tokenizer = copy.deepcopy(given)
    else:
        raise InputError("Give its transformers tokenizer too, as tokenizer=.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise InputError("It has no tokenizer. Give one, as tokenizer=.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    return tokenizer


def _original(source: Any, config: Any, revision: str | None, device: torch.device) -> Any:
    """transformers' model in float32. A user's own gives its weights, and is not touched."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, GenerationConfig

    kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    weights: dict[str, Any]
    if isinstance(source, str):
        weights = {"pretrained_model_name_or_path": source, "revision": revision or "main"}
    elif type(source) is kind:
        weights = {"pretrained_model_name_or_path": None, "state_dict": source.state_dict()}
    else:
        raise InputError(f"It is a {type(source).__name__}, and must be a plain {kind.__name__}.")
    with torch.device("meta"):
        _require_room(kind(copy.deepcopy(config)).num_parameters(), device)
    # Else, where safetensors are missing, a service is asked to open a pull request that adds them.
    with patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1"):
        model, report = kind.from_pretrained(
            **weights,
            config=config,
            use_safetensors=True,
            dtype=torch.float32,
            attn_implementation="eager",  # the others leave out a cap on attention scores
            generation_config=GenerationConfig(),  # so that none is fetched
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
    from transformers import AutoConfig, PreTrainedModel

    is_name = isinstance(source, str)
    if revision is not None and (not is_name or Path(source).is_dir()):
        raise InputError("revision is for a model that is given by its name on the hub.")
    if is_name:
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    elif isinstance(source, PreTrainedModel):
        config = copy.deepcopy(source.config)
    else:
        raise InputError("Give a name on the hub, a folder, or a model from transformers.")
    family, cfg = translate(config)
    tokenizer = _tokenizer(source, revision) if tokenizer is None else _tokenizer(tokenizer, None)
    if tokenizer.vocab_size > cfg.d_vocab:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, and the model {cfg.d_vocab:,}."
        )
    original = _original(source, config, revision, device)
    model = with_weights(cfg, family.convert(original, cfg))
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = len(tokenizer.encode("")) > 0

    # A backstop, for an option that a later transformers adds to a family.
    tokens = torch.arange(min(24, cfg.n_ctx))[None] % cfg.d_vocab
    if not agree(model(tokens).log_softmax(-1), original(tokens).logits.log_softmax(-1), 1e-3):
        raise InputError("TransformerLens does not reproduce its outputs.")
    return model


@torch.no_grad()
def load_model(
    source: Any, device: torch.device, tokenizer: Any = None, revision: str | None = None
) -> HookedTransformer:
    """`source` is a name on the hub, a folder, or a transformers model, which needs `tokenizer`.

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
    return model.to(str(device), print_details=False)
