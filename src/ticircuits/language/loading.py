"""A causal language model from the hub or a folder, as a `HookedTransformer`."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch
from transformer_lens import HookedTransformer, loading_from_pretrained

from ticircuits.errors import InputError
from ticircuits.model.precision import agree

# In float32: the hub's copy, TransformerLens's, and the weights on their way between the two.
_BYTES_A_PARAMETER = 4 * 3
_SAFELY = {"trust_remote_code": False}


def _free_bytes() -> int:
    """A container's limit can be far below what its machine has."""
    limit = Path("/sys/fs/cgroup/memory.max")
    stated = limit.read_text().strip() if limit.exists() else ""
    return min(psutil.virtual_memory().available, int(stated) if stated.isdigit() else 2**62)


def _require_room(name: str, n_parameters: int, device: torch.device) -> None:
    needs = [("memory", n_parameters * _BYTES_A_PARAMETER, _free_bytes())]
    if device.type == "cuda":
        needs.append(("GPU memory", n_parameters * 5, torch.cuda.mem_get_info(device)[0]))
    for kind, needed, free in needs:
        if needed > free:
            raise InputError(
                f"{name} has {n_parameters:,} parameters and needs about {needed / 2**30:.1f} GB "
                f"of {kind} to load. {free / 2**30:.1f} GB are free."
            )


def _converted(name: str, theirs: Any, tokenizer: Any) -> HookedTransformer:
    """TransformerLens knows a fixed list of names, so it is shown a bare config.json instead."""
    with tempfile.TemporaryDirectory() as folder:
        theirs.config.architectures = [type(theirs).__name__]
        # TransformerLens reads this old name, which GPT-2 models saved of late no longer have.
        theirs.config.n_ctx = getattr(theirs.config, "max_position_embeddings", None)
        theirs.config.save_pretrained(folder)
        source = name if "gemma" in theirs.config.model_type else folder  # known by name alone
        cfg = loading_from_pretrained.get_pretrained_model_config(
            source, fold_ln=True, device="cpu"
        )
        weights = loading_from_pretrained.get_pretrained_state_dict(source, cfg, theirs)
    cfg.model_name, cfg.tokenizer_name = name, None
    cfg.n_ctx = min(cfg.n_ctx, 2048)  # each layer keeps a mask of this length squared
    model = HookedTransformer(cfg, move_to_device=False)
    model.tokenizer = tokenizer
    model.cfg.tokenizer_prepends_bos = len(tokenizer.encode("")) > 0
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    is_centred = cfg.normalization_type in ("LN", "LNPre")
    model.load_and_process_state_dict(
        weights,
        fold_ln=cfg.normalization_type in ("LNPre", "RMSPre"),
        center_writing_weights=is_centred,
        center_unembed=is_centred,
    )
    return model.eval()


@torch.no_grad()
def load_model(name: str, device: torch.device) -> HookedTransformer:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    try:
        config = AutoConfig.from_pretrained(name, **_SAFELY)
        with torch.device("meta"):
            size = AutoModelForCausalLM.from_config(config, **_SAFELY).num_parameters()
        _require_room(name, size, device)
        tokenizer = AutoTokenizer.from_pretrained(name, **_SAFELY)
        theirs = AutoModelForCausalLM.from_pretrained(
            name, use_safetensors=True, dtype=torch.float32, **_SAFELY
        )
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            model = _converted(name, theirs, tokenizer)
    except InputError:
        raise
    except Exception as error:  # the hub's client and the two libraries share no base class
        why = str(error).strip().split("\n")[0][:300]
        raise InputError(
            f"Cannot load {name}. It must be a causal language model that TransformerLens knows, "
            f"with safetensors weights and no code of its own. {type(error).__name__}: {why}"
        ) from None
    tokens = torch.arange(1, 25)[None] % model.cfg.d_vocab
    if not agree(model(tokens).log_softmax(-1), theirs(tokens).logits.log_softmax(-1), 1e-3):
        raise InputError(f"TransformerLens does not reproduce the outputs of {name}.")
    return model.to(str(device), print_details=False)
