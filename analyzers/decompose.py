"""The leading singular values and vectors of S = QKᵀ, without ever forming that L×L matrix."""

from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.kernels.eigenvalues import top_eigenvalues
from analyzers.kernels.gram import gram_factor, gram_matrix

OVERSAMPLING, POWER_ITERATIONS = 16, 4
EXTRA_LANCZOS_STEPS = 24


def singular_values(q: Tensor, k: Tensor, rank: int = 4, method: str = "gram") -> Tensor:
    """The `rank` largest singular values of QKᵀ: [..., L, d] twice gives [..., rank].

    Leading axes broadcast. Values past min(L, d) are zero. The result is float32, or float64
    for float64 input. `gram` is exact; `randomized` and `lanczos` are iterative cross-checks.
    """
    if method != "gram":
        return svd(q, k, rank, method)[1]
    nonzero = _check(q, k, rank, method)
    # With CCᵀ = KᵀK, the σ² are the eigenvalues of (QᵀQ)(KᵀK), and so of the symmetric Cᵀ(QᵀQ)C.
    factor = gram_factor(gram_matrix(k))
    values = top_eigenvalues(factor.mT @ gram_matrix(q) @ factor, nonzero).sqrt()
    return _pad_and_cast(values, rank, q, k)


def svd(q: Tensor, k: Tensor, rank: int = 4, method: str = "gram") -> tuple[Tensor, Tensor, Tensor]:
    """`(u, s, v)` with QKᵀ ≈ u diag(s) vᵀ: vectors of [..., L, rank], padded like the values."""
    nonzero = _check(q, k, rank, method)
    wide_q, wide_k = q.double(), k.double()
    basis = torch.linalg.qr(METHODS[method](wide_q, wide_k, nonzero)).Q
    v, s, rotation = torch.linalg.svd(wide_k @ (wide_q.mT @ basis), full_matrices=False)
    u = basis @ rotation.mT
    u, s, v = (_pad_and_cast(part[..., :nonzero], rank, q, k) for part in (u, s, v))
    return u, s, v


# Each method returns columns, [..., L, at least rank], that span the leading left vectors.


def _gram(q: Tensor, k: Tensor, rank: int) -> Tensor:
    factor = gram_factor(gram_matrix(k))
    vectors = torch.linalg.eigh(factor.mT @ gram_matrix(q) @ factor).eigenvectors
    return q @ (factor @ vectors.flip(-1)[..., :rank])


def _randomized(q: Tensor, k: Tensor, rank: int) -> Tensor:
    columns = q @ (k.mT @ _noise(k, min(rank + OVERSAMPLING, k.shape[-1])))
    for _ in range(POWER_ITERATIONS):
        right = k @ (q.mT @ torch.linalg.qr(columns).Q)
        columns = q @ (k.mT @ torch.linalg.qr(right).Q)
    return columns


def _lanczos(q: Tensor, k: Tensor, rank: int) -> Tensor:
    """Golub-Kahan bidiagonalisation with full reorthogonalisation."""
    v = _noise(k, 1)
    lefts: list[Tensor] = []
    rights: list[Tensor] = []
    for _ in range(min(2 * rank + EXTRA_LANCZOS_STEPS, *q.shape[-2:])):
        lefts.append(_orthonormal(q @ (k.mT @ v), lefts))
        rights.append(v := _orthonormal(k @ (q.mT @ lefts[-1]), rights))
    return torch.cat(lefts, -1)


METHODS = {"gram": _gram, "randomized": _randomized, "lanczos": _lanczos}


def _orthonormal(vector: Tensor, others: list[Tensor]) -> Tensor:
    if others:
        basis = torch.cat(others, -1)
        for _ in range(2):  # one pass leaves rounding errors as large as a small remainder
            vector = vector - basis @ (basis.mT @ vector)
    return F.normalize(vector, dim=-2, eps=1e-300)


def _noise(k: Tensor, columns: int) -> Tensor:
    """Seeded and shared by all heads, so that a result does not depend on its batch."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(k.shape[-2], columns, generator=generator).to(k)


def _check(q: Tensor, k: Tensor, rank: int, method: str) -> int:
    """Refuse bad arguments. Returns how many of the values asked for can be other than zero."""
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if not isinstance(rank, Integral) or rank < 1:
        raise ValueError(f"rank must be a whole number of at least 1, not {rank!r}")
    for name, tensor in (("q", q), ("k", k)):
        if not isinstance(tensor, Tensor) or tensor.is_complex():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{name} must be a torch tensor of real numbers, not {kind}")
    shapes = f"q is {list(q.shape)} and k is {list(k.shape)}"
    if min(q.ndim, k.ndim) < 2 or q.shape[-2:] != k.shape[-2:] or 0 in q.shape[-2:]:
        raise ValueError(f"q and k must be [..., L, d] with the same L and d above 0; {shapes}")
    try:
        torch.broadcast_shapes(q.shape, k.shape)
    except RuntimeError:
        raise ValueError(f"the leading axes of q and k do not broadcast; {shapes}") from None
    for name, tensor in (("q", q), ("k", k)):
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    return min(rank, *q.shape[-2:])


def _pad_and_cast(result: Tensor, rank: int, q: Tensor, k: Tensor) -> Tensor:
    dtype = torch.float64 if torch.float64 in (q.dtype, k.dtype) else torch.float32
    return F.pad(result, (0, rank - result.shape[-1])).to(dtype)
