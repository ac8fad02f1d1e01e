"""A user's model, copied with all that they did to it, or refused for what would be lost."""

import copy
from typing import Any

import torch
from torch import nn
from transformer_lens.hook_points import HookPoint
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.model_bridge.generalized_components import JointQKVAttentionBridge

from ticircuits.errors import InputError
from ticircuits.model.hook_points import hooks_on

# Both leave hooks of their own on a model that has run, which only record.
_LIBRARIES = ("transformers.", "transformer_lens.")


def _require_no_hooks(model: nn.Module) -> None:
    for name, module in model.named_modules():
        for hook in hooks_on(module):
            if isinstance(module, HookPoint) or not str(hook.__module__).startswith(_LIBRARIES):
                raise InputError(
                    f"It has a hook on {name or 'itself'}, which would be lost. Remove it, and "
                    "hook the `.model` of what is returned."
                )


def _require_plain(model: nn.Module, plain: Any) -> None:
    for name, wanted in plain.named_modules():
        module = model.get_submodule(name)
        module = getattr(module, "original_component", module)  # which a bridge wraps
        is_head = wanted is plain.get_output_embeddings()  # which may have been given a bias
        has_same_weights = is_head or _weights(module) == _weights(wanted)
        if type(module) is not type(wanted) or "forward" in vars(module) or not has_same_weights:
            raise InputError(
                f"{name or 'It'} must be a plain {type(wanted).__name__}, with no forward or "
                "weights of your own, since TransformerLens would compute it as one."
            )


def _weights(module: nn.Module) -> set[str]:
    return set(dict(module.named_parameters(recurse=False)))


def _require_own_weights(bridge: TransformerBridge) -> None:
    """We read transformers' weights, and a bridge may compute with others."""
    if bridge._weights_processed:
        raise InputError(
            "This TransformerBridge has processed weights, as from enable_compatibility_mode(). "
            "Pass it without them: loading folds and centres them too."
        )
    if bridge.original_model.config.model_type == "gpt_neo":
        raise InputError("A TransformerBridge of GPT-Neo cannot be read. Pass transformers' model.")
    for name, attn in bridge.named_modules():
        if isinstance(attn, JointQKVAttentionBridge):
            from_joint = nn.ModuleList(attn.split_qkv_matrix(attn.original_component))
            in_use = nn.ModuleList([attn.q, attn.k, attn.v])
            if not all(map(torch.equal, from_joint.parameters(), in_use.parameters())):
                raise InputError(f"The q, k or v of {name} differs from its joint matrix.")


def float_copy(model: Any, plain: nn.Module) -> Any:
    """In float32 on the CPU. `plain` is the model as its config describes it."""
    _require_no_hooks(model)
    if isinstance(model, TransformerBridge):
        _require_own_weights(model)
        model = model.original_model
    _require_plain(model, plain)
    # Tensors are only read, so they are shared where they can be. deepcopy refuses a bridge's W_Q.
    attributes = [value for module in model.modules() for value in vars(module).values()]
    shared = {id(each): each for each in attributes if torch.is_tensor(each)}
    shared |= {id(each): nn.Parameter(each.to("cpu", torch.float32)) for each in model.parameters()}
    return copy.deepcopy(model, shared).to("cpu", torch.float32).eval()
