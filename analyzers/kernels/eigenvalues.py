"""The largest eigenvalues of many small positive semi-definite float64 matrices.

cuSOLVER takes milliseconds a matrix. Here one thread block reduces a matrix to tridiagonal form
in its registers, by Householder reflections, and a last kernel counts its way to each eigenvalue.
Nothing iterates to convergence, so close or equal eigenvalues cost neither time nor accuracy.

Only the first few reflections, which take out the dominant eigenvalues, need float64.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from analyzers.kernels import cuda

MAX_SIZE = 256  # a larger matrix does not fit its threads' registers


def top_eigenvalues(matrices: Tensor, count: int) -> Tensor:
    """[..., d, d] gives [..., count], largest first, for count <= d. Reads the upper triangle."""
    if matrices.is_cuda and matrices.shape[-1] <= MAX_SIZE:
        return top_eigenvalues_fused(matrices, count)
    return top_eigenvalues_torch(matrices, count)


def top_eigenvalues_torch(matrices: Tensor, count: int) -> Tensor:
    return torch.linalg.eigvalsh(matrices, "U").flip(-1)[..., :count].clamp(min=0)


def macros(d: int) -> dict[str, int]:
    """A thread has registers for 16 rows of tiles in float32."""
    return {"D": d, "NARROW": 8 if d <= 128 else 16}


def top_eigenvalues_fused(matrices: Tensor, count: int) -> Tensor:
    d = matrices.shape[-1]
    flat = matrices.reshape(-1, d, d).double().contiguous()
    n, rests = len(flat), torch.empty_like(flat, dtype=torch.float32)
    traces, bands, values = (flat.new_empty((n, size)) for size in (1, 2 * d, count))
    done = flat.new_empty(n, dtype=torch.int32)
    # With trace t and Frobenius norm f, the `count`th eigenvalue of a rest is at least
    # (t - √(count - 1)·f) / d, and the matrix's is no less. Once t / f has passed this ratio,
    # rounding errors in proportion to f are small beside every eigenvalue that is wanted.
    ratio = (count - 1) ** 0.5 + 0.5
    module = cuda.module("tridiagonal.cu", flat.device, **macros(d))
    module.run("reduce_wide", (n,), 256, flat, traces, bands, rests, done, ratio)
    module.run("reduce_narrow", (n,), macros(d)["NARROW"] ** 2, rests, bands, done)
    _bisect[n, triton.cdiv(count, 4)](bands, traces, values, count, d, num_warps=1)
    return values.view(*matrices.shape[:-2], count)


@triton.jit(do_not_specialize=["count"])
def _bisect(
    bands: tl.tensor, traces: tl.tensor, values: tl.tensor, count: int, D: tl.constexpr
) -> None:
    """Narrow down four eigenvalues' logarithms, 8 trial values each a round, by Sturm's count."""
    matrix, which = tl.program_id(0).to(tl.int64), tl.program_id(1) * 4 + tl.arange(0, 4)
    trials = (tl.arange(0, 8) + 1).to(tl.float64)
    low = tl.full((4,), -42, tl.float64)  # e⁻⁴² of the trace is below float64's rounding
    width = tl.full((), 43, tl.float64)
    for _ in range(11):
        width /= 9
        larger = _count(bands + matrix * 2 * D, tl.exp(low[:, None] + trials * width), D)
        low += tl.sum((larger > which[:, None]).to(tl.int32), 1) * width
    found = tl.exp(low + width / 2) * tl.load(traces + matrix)
    tl.store(values + matrix * count + which, found, mask=which < count)


@triton.jit
def _count(band: tl.tensor, shifts: tl.tensor, D: tl.constexpr) -> tl.tensor:
    """How many eigenvalues exceed each shift: as many as minors have their predecessor's sign."""
    pivot, coupling = tl.full(shifts.shape, 1, tl.float64), tl.zeros((), tl.float64)
    larger = tl.zeros(shifts.shape, tl.int32)
    for first in range(0, D, 8):  # a division is slow, and eight steps without stay within range
        before, minor = tl.full(shifts.shape, 1, tl.float64), pivot
        for step in tl.static_range(8):
            inside = (D % 8 == 0) | (first + step < D)
            diagonal = tl.load(band + first + step, inside, other=0)
            before, minor = minor, (diagonal - shifts) * minor - coupling * before
            minor = tl.where(minor == 0, -1e-37 * before, minor)
            larger += (minor.to(tl.int64, bitcast=True) ^ before.to(tl.int64, bitcast=True)) >= 0
            coupling = tl.load(band + D + first + step, inside, other=0)
        pivot = minor / before
    return larger
