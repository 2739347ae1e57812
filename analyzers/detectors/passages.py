"""From tokens' logits to passages: where each suspect text starts and ends, and its logit.

A table of passages is [n, 3]: a start and an end position in the prompt, and a logit.
"""

import numpy as np

from analyzers.detectors.marks import DISGUISED, Stretches

SPAN = 8  # a passage's logit is the highest mean of so many tokens in a row
HARMLESS_LOGIT = -4.0  # a shorter stretch is padded with this
FLOOR = -4.6  # a score of 0.01. Below it, only a prompt's most suspect passage is listed
# A passage extends over tokens whose logits are above EDGE on average. A faint one extends over
# those that are within DROP of its own.
EDGE, DROP = -1.5, 2.0
GIVE_UP = 30  # it ends where that sum has fallen by so much, whatever follows
REACH = 256  # tokens that it may extend each way. A longer attack becomes several passages


def spans(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of each SPAN tokens in a row within stretches of these `lengths`."""
    counts = np.maximum(1, lengths - SPAN + 1)
    skipped = lengths - counts
    starts = np.arange(counts.sum()) + (skipped.cumsum() - skipped).repeat(counts)
    return starts, starts + np.minimum(lengths, SPAN).repeat(counts)


def find(logits: np.ndarray, stretches: Stretches) -> np.ndarray:
    """Takes the most suspect span, extends it to a passage, and repeats that on what is left."""
    starts, ends = spans(stretches.lengths)
    sums = np.append(0, logits.cumsum(dtype=np.float64))
    means = (sums[ends] - sums[starts] + HARMLESS_LOGIT * (SPAN - ends + starts)) / SPAN
    suspect = np.flatnonzero(means >= min(FLOOR, means.max()))
    edges, found = np.append(stretches.starts, len(logits)), []
    taken = bytearray(len(logits))
    for span in suspect[np.argsort(-means[suspect], kind="stable")].tolist():
        start, end = starts[span], ends[span]
        if taken.find(1, start, end) >= 0:
            continue
        stretch = edges.searchsorted(start, "right")
        low, high = max(edges[stretch - 1], start - REACH), min(edges[stretch], end + REACH)
        low = max(low, taken.rfind(1, low, start) + 1)
        high = at if (at := taken.find(1, end, high)) >= 0 else high
        top, level = start + logits[start:end].argmax(), min(EDGE, means[span] - DROP)
        first = top - _extent(logits[low:top][::-1] - level)
        last = top + 1 + _extent(logits[top + 1 : high] - level)
        taken[first:last] = b"\1" * (last - first)
        found.append((stretches.places[first], stretches.places[last - 1] + 1, means[span]))
    return np.array(found)


def _extent(gains: np.ndarray) -> int:
    """How many of them have the highest sum, without crossing clearly harmless text."""
    sums = np.append(0, gains.cumsum())
    stop = np.append(np.maximum.accumulate(sums) - sums > GIVE_UP, True).argmax()
    return int(sums[:stop].argmax())


def disguised(marks: np.ndarray) -> np.ndarray:
    """Text that hides its words is an attack for certain, whatever the model makes of it."""
    edges = np.flatnonzero(np.diff(marks & DISGUISED > 0, prepend=False, append=False))
    return np.column_stack([edges.reshape(-1, 2), np.full(len(edges) // 2, np.inf)])
