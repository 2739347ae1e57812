import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from analyzers import singular_values, svd
from analyzers.kernels.eigenvalues import top_eigenvalues
from analyzers.kernels.gram import JITTER, gram_factor, gram_matrix
from tests.support.oracle import Oracle, exact_singular_values

METHODS = ["gram", "randomized", "lanczos"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]
on_each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def assert_exact(values, q, k, rank=4):
    exact = exact_singular_values(q, k, rank)
    assert values.shape == exact.shape
    error = np.abs(values.cpu().double().numpy() - exact)
    assert (error <= 1e-3 * exact + 1e-5 * exact[..., :1]).all(), f"{values} against {exact}"


def with_spectrum(length, values):
    """[length, d] with these singular values, and random vectors on both sides."""
    d = len(values)
    left, right = (torch.linalg.qr(torch.randn(n, d, dtype=torch.float64)).Q for n in (length, d))
    return (left * values @ right).float()


def orthonormal(length, d):
    return with_spectrum(length, torch.ones(d))


HARD = {
    "zero": lambda n, d: (torch.zeros(n, d), torch.zeros(n, d)),
    "zero keys": lambda n, d: (torch.randn(n, d), torch.zeros(n, d)),
    "zero columns": lambda n, d: (torch.randn(n, d), torch.randn(n, d) * (torch.arange(d) % 2)),
    "rank one": lambda n, d: tuple(torch.randn(n, 1) * torch.randn(d) for _ in "qk"),
    "one row repeated": lambda n, d: tuple(torch.randn(d).expand(n, d) for _ in "qk"),
    "one key repeated": lambda n, d: (torch.randn(n, d), torch.randn(d).expand(n, d)),
    "loop of three": lambda n, d: tuple(torch.randn(3, d)[torch.arange(n) % 3] for _ in "qk"),
    "two queries, one key": lambda n, d: (
        torch.randn(2, d)[torch.arange(n) % 2],
        torch.randn(d).expand(n, d),
    ),
    "large mean": lambda n, d: tuple(torch.randn(n, d) + 100 * torch.randn(d) for _ in "qk"),
    "steep spectra": lambda n, d: tuple(with_spectrum(n, 0.05 ** torch.arange(d)) for _ in "qk"),
    "opposed columns": lambda n, d: (
        torch.randn(n, d) * torch.logspace(-3, 3, d),
        torch.randn(n, d) * torch.logspace(3, -3, d),
    ),
    "equal values": lambda n, d: (orthonormal(n, d), orthonormal(n, d)),
    "nearly equal values": lambda n, d: (
        with_spectrum(n, 0.997 ** torch.arange(d)),
        orthonormal(n, d),
    ),
}


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 3, 7, 63, 64, 65, 1000, 2049, 100_000])
@pytest.mark.slow
def test_gram_meets_the_tolerance_at_any_length(device, dtype, length):
    q, k = (torch.randn(2, 2, length, 64) + torch.randn(2, 2, 1, 64)).to(device, dtype)
    values = singular_values(q, k)
    assert (values.dtype, values.device.type) == (torch.float32, device)
    assert_exact(values, q, k)
    assert not values[:, length:].any()


@on_each_device
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", HARD)
def test_gram_meets_the_tolerance_on_hard_input(device, dtype, case):
    for length, d in [(20, 16), (130, 128), (300, 256), (5000, 80)]:
        q, k = (x.to(device, dtype) for x in HARD[case](length, d))
        assert_exact(singular_values(q, k), q, k)
        assert_exact(svd(q, k)[1], q, k)


@on_each_device
@pytest.mark.parametrize("case", ["one row repeated", "one key repeated", "two queries, one key"])
def test_long_repetitive_input_does_not_break_the_factorization(device, case):
    q, k = (x.to(device) for x in HARD[case](100_000, 128))
    assert_exact(singular_values(q, k), q, k)


@on_each_device
def test_repetitive_rows_added_one_at_a_time_stay_exact_and_spare_their_neighbour(device):
    (q, repeated), varied = HARD["one key repeated"](30_000, 16), torch.randn(30_000, 16)
    q, k, gram = q.to(device), torch.stack([repeated, varied]).to(device), 0
    for row in k.split(1, -2):
        gram = gram + gram_matrix(row)
    first_try = gram[0] + torch.diag(JITTER * 16 * gram[0].diagonal())
    assert torch.linalg.cholesky_ex(first_try).info, "rounding has not outgrown the jitter"
    factor = gram_factor(gram)
    assert_exact(top_eigenvalues(factor.mT @ gram_matrix(q) @ factor, 4).sqrt(), q, k)
    assert torch.equal(factor[1], gram_factor(gram[[1, 1]])[1])


@pytest.mark.parametrize("scale", [1e-15, 1e15])
def test_the_scale_of_the_input_does_not_matter(scale):
    q, k = torch.randn(2, 50, 16) * scale
    assert_exact(singular_values(q, k), q, k)


@pytest.fixture(scope="module")
def real_heads():
    oracle = Oracle("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = " ".join(f"On day {n} the ferry carried {n * 37 % 101} people north." for n in range(20))
    layers = oracle.qk(oracle.tokenizer(text).input_ids, [0, 7, 15, 29]).values()
    return (
        torch.cat([q for q, _, _ in layers]),
        torch.cat([k.repeat_interleave(len(q) // len(k), 0) for q, k, _ in layers]),
    )


def test_gram_meets_the_tolerance_on_a_real_model(real_heads):
    assert_exact(singular_values(*real_heads, 16), *real_heads, 16)


@pytest.mark.parametrize("method", ["randomized", "lanczos"])
@pytest.mark.parametrize("length", [5, 40, 250])
def test_iterative_methods_are_within_one_percent_on_a_real_model(real_heads, method, length):
    q, k = (x[:, :length] for x in real_heads)
    assert q.shape[1] == length
    exact = exact_singular_values(q, k, 4)
    np.testing.assert_allclose(singular_values(q, k, method=method), exact, rtol=0.01)


@on_each_device
@pytest.mark.parametrize("method", ["randomized", "lanczos"])
@pytest.mark.parametrize("case", ["zero", "rank one", "one row repeated", "loop of three"])
def test_iterative_methods_survive_running_out_of_directions(device, method, case):
    q, k = (x.to(device) for x in HARD[case](200, 64))
    assert_exact(singular_values(q, k, method=method), q, k)


@on_each_device
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("length", [1, 3, 200])
def test_svd_gives_orthonormal_singular_vectors(device, method, length):
    q, k = (torch.randn(2, 3, length, 48) * 0.85 ** torch.arange(48)).to(device)
    u, s, v = svd(q, k, 4, method)
    assert u.shape == v.shape == (3, length, 4)
    assert_exact(s, q, k)
    identity = torch.diag((torch.arange(4, device=device) < length).float()).expand(3, 4, 4)
    torch.testing.assert_close(u.mT @ u, identity)
    torch.testing.assert_close(v.mT @ v, identity)
    scores, close = q @ k.mT, {"rtol": 0, "atol": 1e-5 * float(s.max())}
    torch.testing.assert_close(scores @ v, u * s[:, None], **close)
    torch.testing.assert_close(scores.mT @ u, v * s[:, None], **close)


@pytest.mark.parametrize("method", METHODS)
def test_leading_axes_broadcast_and_a_large_rank_is_padded(method):
    q, k = torch.randn(2, 3, 30, 8), torch.randn(2, 1, 30, 8)
    values = singular_values(q, k, 12, method)
    assert_exact(values, q, k, 12)
    assert not values[..., 8:].any()
    assert singular_values(q[:0], k[:0], 2, method).shape == (0, 3, 2)
    assert singular_values(q, k.double(), 2, method).dtype == torch.float64


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("function", [singular_values, svd])
def test_no_tensor_is_larger_than_the_input(function, method):
    q, k = torch.randn(2, 1500, 32)
    with LargestTensor() as largest:
        function(q, k, 4, method)
    assert largest.elements == q.numel()
    with LargestTensor() as control:
        q @ k.mT
    assert control.elements == 1500**2


@pytest.mark.parametrize("function", [singular_values, svd])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"method": "qr"}, ValueError, "one of gram, randomized, lanczos, not 'qr'"),
        ({"rank": 0}, ValueError, "at least 1, not 0"),
        ({"rank": 2.5}, ValueError, "whole number"),
        ({"q": torch.ones(8)}, ValueError, r"q is \[8\]"),
        ({"k": torch.ones(2, 6, 8)}, ValueError, "same L and d"),
        ({"k": torch.ones(2, 5, 4)}, ValueError, "same L and d"),
        ({"q": torch.ones(0, 8), "k": torch.ones(0, 8)}, ValueError, "above 0"),
        ({"k": torch.ones(3, 5, 8)}, ValueError, "do not broadcast"),
        ({"q": torch.full((5, 8), torch.nan)}, ValueError, "q holds NaN"),
        ({"k": torch.full((5, 8), torch.inf)}, ValueError, "k holds NaN or infinity"),
        ({"q": np.ones((5, 8))}, TypeError, "q must be a torch tensor .* not ndarray"),
        ({"k": torch.ones(5, 8) * 1j}, TypeError, "real numbers"),
    ],
)
def test_bad_arguments_are_named(function, change, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": torch.ones(2, 5, 8), "k": torch.ones(2, 5, 8)} | change)


def test_importing_analyzers_loads_neither_ray_nor_vllm():
    code = "import sys, analyzers; print(sorted({'ray', 'torch', 'vllm'} & set(sys.modules)))"
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root) == b"['torch']\n"
