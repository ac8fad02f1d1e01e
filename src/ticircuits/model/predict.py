"""A model's answers to a batch, by the fastest route that honours its hooks."""

from jaxtyping import Float
from torch import Tensor, nn

from ticircuits.model.fast import fast_forward
from ticircuits.model.transformer import Transformer
from ticircuits.tasks import AnyBatch, separate_tokens


def has_hooks(model: nn.Module) -> bool:
    """TransformerLens hooks are PyTorch hooks, so this sees both kinds."""
    return any(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        for module in model.modules()
    )


def hooked_forward(model: Transformer, batch: AnyBatch) -> Float[Tensor, "context query"]:
    return model(separate_tokens(batch, model.settings))[:, -1, 0].reshape(batch.targets.shape)


def can_go_fast(model: Transformer) -> bool:
    """The fast pass knows no hooks, and no attention biases that someone set by hand."""
    biases = (p for name, p in model.named_parameters() if ".attn.b_" in name)
    return not has_hooks(model) and not any(bias.any() for bias in biases)


def predict(model: Transformer, batch: AnyBatch) -> Float[Tensor, "context query"]:
    forward = fast_forward if can_go_fast(model) else hooked_forward
    return forward(model, batch.to(model.W_U.device))
