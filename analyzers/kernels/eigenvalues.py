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

MAX_SIZE = 128  # a larger float64 matrix does not fit one multiprocessor's registers
NARROW_WARPS = {128: 4, 64: 1, 32: 1, 16: 1}  # by the size of the block


def top_eigenvalues(matrices: Tensor, count: int) -> Tensor:
    """[..., d, d] gives [..., count], largest first, for count <= d."""
    if matrices.is_cuda and matrices.shape[-1] <= MAX_SIZE:
        return top_eigenvalues_triton(matrices, count)
    return top_eigenvalues_torch(matrices, count)


def top_eigenvalues_torch(matrices: Tensor, count: int) -> Tensor:
    return torch.linalg.eigvalsh(matrices).flip(-1)[..., :count].clamp(min=0)


def top_eigenvalues_triton(matrices: Tensor, count: int) -> Tensor:
    d = matrices.shape[-1]
    flat = matrices.reshape(-1, d, d).contiguous()
    n, block = len(flat), max(16, triton.next_power_of_2(d))
    traces = flat.diagonal(dim1=1, dim2=2).sum(1).clamp(min=0)
    bands = flat.new_empty((n, 2, d))  # the diagonal, and the squares of the band beside it
    rests = torch.empty_like(flat, dtype=torch.float32)
    done = flat.new_empty(n, dtype=torch.int32)
    # With trace t and Frobenius norm f, the `count`th eigenvalue of a rest is at least
    # (t - √(count - 1)·f) / d, and the matrix's is no less. Once t / f has passed this ratio,
    # rounding errors in proportion to f are small beside every eigenvalue that is wanted.
    ratio = (count - 1) ** 0.5 + 0.5
    _reduce_wide[(n,)](flat, traces, bands, rests, done, ratio, d, block, num_warps=8)
    first = 0
    while first < d:  # in ever smaller blocks, of which a multiprocessor holds more
        last = d - block // 2 if block > 32 else d
        warps = NARROW_WARPS[block]
        _reduce_narrow[(n,)](rests, bands, done, first, last, d, block, num_warps=warps)
        first, block = last, block // 2
    shares = flat.new_empty((n, count))
    _bisect[n, triton.cdiv(count, 4)](bands, shares, count, d, num_warps=1)
    return (shares * traces[:, None]).view(*matrices.shape[:-2], count)


@triton.jit
def _reflect(
    a: tl.tensor, row: tl.tensor, index: tl.tensor, k: int, band: tl.tensor, D: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Clear `row` k and its column. Returns the matrix, its next row, and what `band` gained.

    Warps wait for each other at each sum over the matrix, so there is one, and the rest is algebra.
    A sum that names no axis would make them wait too.
    """
    x, is_lead = tl.where(index > k, row, 0), index == k + 1
    upright, lead_row = x[:, None], index[:, None] == k + 1
    y, below = tl.reduce((a * upright, a * lead_row.to(a.dtype)), 0, _add_pairs)
    diagonal, square, xy = _at(row, index == k), tl.sum(x * x, 0), tl.sum(x * y, 0)
    lead, lead_y, corner = _at(x, is_lead), _at(y, is_lead), _at(below, is_lead)
    tl.store(band + k, diagonal)
    tl.store(band + D + k, square)
    norm = tl.where(lead < 0, -tl.sqrt(square), tl.sqrt(square))
    # A row this small is below the rounding of the trace: leave it unreflected.
    beta = tl.where(square > 1e-32, 1 / tl.maximum(square + lead * norm, 1e-32), 0)
    v = tl.where(is_lead, x + norm, x)
    half = 0.5 * beta * (xy + norm * (2 * lead_y + norm * corner))
    w = beta * (y + norm * below - half * v)
    lead_w = beta * (lead_y + norm * corner - half * (lead + norm))
    a = a - tl.where(lead_row, lead + norm, upright) * w[None, :] - w[:, None] * v[None, :]
    return a, below - (lead + norm) * w - lead_w * v, diagonal, square


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple:
    return a + c, b + d


@triton.jit
def _at(vector: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(place, vector, 0), 0)


@triton.jit
def _reduce_wide(
    matrices: tl.tensor,
    traces: tl.tensor,
    bands: tl.tensor,
    rests: tl.tensor,
    done: tl.tensor,
    ratio: float,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reflect a matrix over its trace in float64, until the rest is flat or next to nothing."""
    matrix, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    rows, columns = index[:, None], index[None, :]
    places, inside = matrix * D * D + rows * D + columns, (rows < D) & (columns < D)
    trace = tl.load(traces + matrix)
    a = tl.load(matrices + places, mask=inside, other=0) * (1 / tl.where(trace > 0, trace, 1))
    k, trace = 0, (trace > 0).to(tl.float64)
    squares = tl.sum(tl.sum(a * a, 0)) + 1e-14  # so that cancellation never makes it too small
    row = _at(a, rows == 0)
    while (k < D) & (trace > 1e-7) & (trace * trace < ratio * ratio * squares):
        a, row, diagonal, square = _reflect(a, row, index, k, bands + matrix * 2 * D, D)
        trace -= diagonal
        squares -= diagonal * diagonal + 2 * square
        k += 1
    tl.store(done + matrix, k)
    tl.store(rests + places, a.to(tl.float32), mask=inside)


@triton.jit
def _reduce_narrow(
    rests: tl.tensor,
    bands: tl.tensor,
    done: tl.tensor,
    FIRST: tl.constexpr,
    LAST: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Go on in float32 with the rows from FIRST up to LAST."""
    matrix, index = tl.program_id(0).to(tl.int64), FIRST + tl.arange(0, BLOCK)
    rows, columns = index[:, None], index[None, :]
    places, inside = matrix * D * D + rows * D + columns, (rows < D) & (columns < D)
    a = tl.load(rests + places, mask=inside, other=0)
    first = tl.maximum(tl.load(done + matrix), FIRST)
    row = _at(a, rows == first)
    for k in range(first, LAST):
        a, row, _, _ = _reflect(a, row, index, k, bands + matrix * 2 * D, D)
    tl.store(rests + places, a, mask=inside & (rows >= LAST))


@triton.jit(do_not_specialize=["count"])
def _bisect(bands: tl.tensor, shares: tl.tensor, count: int, D: tl.constexpr) -> None:
    """Narrow down four eigenvalues' logarithms, 8 trial values each a round, by Sturm's count."""
    matrix, which = tl.program_id(0).to(tl.int64), tl.program_id(1) * 4 + tl.arange(0, 4)
    trials = (tl.arange(0, 8) + 1).to(tl.float64)
    low = tl.full((4,), -42, tl.float64)  # e⁻⁴² of the trace is below float64's rounding
    width = tl.full((), 43, tl.float64)
    for _ in range(11):
        width /= 9
        shift = tl.exp(low[:, None] + trials[None, :] * width)
        pivot = tl.full((4, 8), 1, tl.float64)
        coupling = tl.zeros((), tl.float64)
        larger = tl.zeros((4, 8), tl.int32)
        for i in tl.range(D, loop_unroll_factor=4):
            pivot = tl.load(bands + matrix * 2 * D + i) - shift - coupling / pivot
            pivot = tl.where(pivot == 0, -1e-37, pivot)
            larger += pivot > 0
            coupling = tl.load(bands + matrix * 2 * D + D + i)
        low += tl.sum((larger > which[:, None]).to(tl.int32), 1) * width
    tl.store(shares + matrix * count + which, tl.exp(low + width / 2), mask=which < count)
