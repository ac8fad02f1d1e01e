"""The large matrix products of the fast pass."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

# PyTorch gives float32 products to MKL, which leaves AVX-512 unused on AMD processors. oneDNN,
# which PyTorch also ships, uses it on any processor that has it.
USE_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return _onednn(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_rows = _onednn(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return to_rows, _onednn(rows.flatten(0, 1).T, gradient.flatten(0, 1))


def project(
    rows: Float[Tensor, "context row d_in"], weight: Float[Tensor, "d_in d_out"]
) -> Float[Tensor, "context row d_out"]:
    if USE_ONEDNN and rows.is_cpu and rows.dtype == torch.float32:
        return _OneDnnProduct.apply(rows.contiguous(), weight.contiguous())
    return rows @ weight
