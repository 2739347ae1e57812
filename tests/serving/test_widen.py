import pytest
import torch
import torch.nn.functional as F

from serving.engine.cpu import widen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [(1,), (2,), (4,), (7,), (2, 3), (2, 20)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_widened_product_is_rounded_once(dtype, tokens, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(*tokens, 600).to(dtype), torch.randn(2000, 600).to(dtype)
    bias = torch.randn(2000).to(dtype) if biased else None
    assert weight.numel() > 2 * widen.TILE
    found = widen.widened_linear(x, weight, bias)
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("capabilities", "kept"),
    [
        ({"avx2": True, "f16c": True, "avx512_bf16": False, "cpu_name": "EPYC"}, []),
        ({"avx512_bf16": True, "avx512_fp16": False}, [torch.bfloat16]),
        ({"bf16": False, "fp16_arith": True}, [torch.float16]),
    ],
)
def test_only_what_the_cpu_cannot_multiply_is_widened(capabilities, kept, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert not widen.is_emulated(torch.float32)
    assert [each for each in widen.INSTRUCTIONS if not widen.is_emulated(each)] == kept
