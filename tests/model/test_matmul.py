"""Both routes of the large products, against plain arithmetic in float64."""

import pytest
import torch

from ticircuits.model import matmul

HAS_ONEDNN = torch.backends.mkldnn.is_available()
ROUTES = [False, pytest.param(True, marks=pytest.mark.skipif(not HAS_ONEDNN, reason="no oneDNN"))]
LAYOUTS = {
    "dense": lambda table: (table[:6].clone(), table[6].clone()),
    "transposed": lambda table: (table[:6].T.contiguous().T, None),
    "columns of one matrix": lambda table: (table.T.contiguous().T[:6], table.T.contiguous()[:, 6]),
    "one bias for all": lambda table: (table[:6], table[6, 0].expand(5)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("use_onednn", ROUTES)
def test_products_and_gradients_in_any_layout(use_onednn, layout, monkeypatch):
    monkeypatch.setattr(matmul, "USE_ONEDNN", use_onednn)
    random = torch.Generator().manual_seed(0)
    rows = torch.randn(4, 3, 6, generator=random).transpose(0, 1).requires_grad_()
    weight, bias = LAYOUTS[layout](torch.randn(7, 5, generator=random))
    inputs = (rows, weight.requires_grad_())

    got = matmul.project(rows, weight, bias)
    wanted = (rows.double() @ weight.double()).float() + (0 if bias is None else bias)
    assert ("OneDnn" in got.grad_fn.name()) == use_onednn
    torch.testing.assert_close(got, wanted)
    upstream = torch.randn(got.shape, generator=random)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, upstream), torch.autograd.grad(wanted, inputs, upstream)
    )


@pytest.mark.parametrize("on_linux", [True, False])
@pytest.mark.parametrize(
    ("vendor", "capability", "is_faster"),
    [
        ("AuthenticAMD", "AVX512", True),
        ("AuthenticAMD", "AVX2", False),
        ("GenuineIntel", "AVX512", False),
    ],
)
def test_onednn_is_for_amd_with_avx512(
    vendor, capability, is_faster, on_linux, tmp_path, monkeypatch
):
    cpuinfo = tmp_path / "cpuinfo"
    if on_linux:
        cpuinfo.write_text(f"processor\t: 0\nvendor_id\t: {vendor}\n", "utf-8")
    monkeypatch.setattr(matmul, "Path", lambda _: cpuinfo)
    monkeypatch.setattr("platform.processor", lambda: "x86_64" if on_linux else f"AMD64, {vendor}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert matmul._onednn_is_faster() == is_faster
