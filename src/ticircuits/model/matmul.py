"""The large matrix products of the fast passes."""

import platform
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor


def _onednn_is_faster() -> bool:
    """PyTorch's default, MKL, leaves AVX-512 unused on AMD processors, and wins on Intel's."""
    on_linux = Path("/proc/cpuinfo")
    processor = on_linux.read_text("utf-8") if on_linux.exists() else platform.processor()
    return "AuthenticAMD" in processor and torch.backends.cpu.get_cpu_capability() == "AVX512"


USE_ONEDNN = torch.backends.mkldnn.is_available() and _onednn_is_faster()


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


class _OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return _onednn(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        rows, weight = ctx.saved_tensors
        gradient = gradient.contiguous()
        to_rows = _onednn(gradient, weight.T) if ctx.needs_input_grad[0] else None
        if rows is None:
            return to_rows, None, None
        return to_rows, _onednn(rows.flatten(0, -2).T, gradient.flatten(0, -2)), None


def project(
    rows: Float[Tensor, "*batch d_in"],
    weight: Float[Tensor, "d_in d_out"],
    bias: Float[Tensor, " d_out"] | None = None,
) -> Float[Tensor, "*batch d_out"]:
    """`rows @ weight + bias`. The bias gets no gradient."""
    bias = None if bias is None else bias.detach().contiguous()  # oneDNN ignores its stride
    if USE_ONEDNN and rows.is_cpu and rows.dtype == torch.float32:
        dense = weight if weight.T.is_contiguous() else weight.contiguous()
        return _OneDnnProduct.apply(rows.contiguous(), dense, bias)
    return torch.nn.functional.linear(rows, weight.T, bias)
