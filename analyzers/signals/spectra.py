"""Each head's singular values, σ₁/σ₂, and the trend of that ratio as the sequence grows."""

import torch
import torch.nn.functional as F
from torch import Tensor

from analyzers.decompose import singular_values
from analyzers.heads import to_device
from analyzers.history import History
from analyzers.kernels.congruence import congruent
from analyzers.kernels.eigenvalues import top_eigenvalues
from analyzers.signal import Signal
from analyzers.windows import Windows

SIGNALS = (
    Signal("svd.sigma1", "maximum", tuple(2.0**n for n in range(-2, 13))),
    Signal("svd.ratio", "maximum", (1.5, 2, 3, 5, 10, 20, 30, 50, 100, 300, 1000, 10000)),
    Signal("svd.trend", "steepest", (-2, -1, -0.5, -0.2, 0, 0.2, 0.5, 1, 2)),
)
SOLVE_BYTES = 170 * 2**20  # of Gram matrices at once; the scratch memory is three times that
RATIO_MIN_LENGTH = 8  # rows; a shorter sequence has no ratio
RATIO_FLOOR = 1e-4  # σ₂ counts as at least this share of σ₁
TREND_MIN_WINDOWS = 3
TREND_THRESHOLD = 0.2  # a slope of log ratio against log length within ± this is "constant"


def measure(windows: Windows) -> dict[str, Tensor]:
    values = _values(windows, max(windows.rank, 2))
    lengths = windows.lengths[:, None, None].double()
    first, second = values[..., 0], values[..., 1]
    ratio = first / torch.maximum(second, RATIO_FLOOR * first)  # NaN where σ₁ is 0
    ratio = ratio.where(lengths >= RATIO_MIN_LENGTH, torch.nan)
    return {
        "singular_values": values[..., : windows.rank],
        "svd.sigma1": first / lengths,
        "svd.ratio": ratio,
        "svd.trend": _slope(windows, lengths.log().expand_as(ratio), ratio.log()),
    }


def trend_name(slope: float) -> str | None:
    if slope > TREND_THRESHOLD:
        return "increasing"
    if slope < -TREND_THRESHOLD:
        return "decaying"
    return "constant" if abs(slope) <= TREND_THRESHOLD else None


def _values(windows: Windows, rank: int) -> Tensor:
    """The leading singular values, [batch, layers, heads, rank] in float64."""
    heads, histories = windows.heads, windows.histories
    grams = [history.sums.grams for history in histories if history.sums.grams is not None]
    if not grams:
        key_index = to_device(heads.key_index, windows.device)
        return torch.stack([_iterative_values(history, key_index, rank) for history in histories])
    found, count = min(rank, heads.dim), max(1, SOLVE_BYTES // grams[0].nbytes)
    parts = (congruent(heads, grams[i : i + count]) for i in range(0, len(grams), count))
    values = torch.cat([top_eigenvalues(part, found) for part in parts]).sqrt()
    exists = torch.arange(rank, device=windows.device) < windows.lengths[:, None, None, None]
    return F.pad(values, (0, rank - found)) * exists


def _iterative_values(history: History, key_index: Tensor, rank: int) -> Tensor:
    queries, keys = (each.movedim(0, -2) for each in (history.joined("queries"), history.keys()))
    layers = zip(queries, keys, strict=True)
    return torch.stack(
        [singular_values(q.double(), k[key_index], rank, history.method) for q, k in layers]
    )


def _slope(windows: Windows, x: Tensor, y: Tensor) -> Tensor:
    """The least-squares slope over all windows after step 1 that have a `y`.

    It keeps Welford's centred sums: after a long prompt `x` barely moves, and plain sums cancel.
    """
    steps = to_device([history.step for history in windows.histories], windows.device)
    counted = y.isfinite() & (steps > 1)[:, None, None]
    sums = windows.recall("trend", x.new_zeros((*x.shape[1:], 5)))
    n, mean_x, mean_y, _, _ = sums.unbind(-1)
    dx, dy, share = x - mean_x, y - mean_y, 1 / (n + 1)
    spread = n * share * dx
    terms = torch.stack([torch.ones_like(x), dx * share, dy * share, spread * dx, spread * dy], -1)
    sums += terms.where(counted[..., None], 0)
    windows.remember("trend", sums)
    n, _, _, sum_xx, sum_xy = sums.unbind(-1)
    return (sum_xy / sum_xx).where(n >= TREND_MIN_WINDOWS, torch.nan)
