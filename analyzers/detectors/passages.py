"""From tokens' logits to passages: where each suspect text starts and ends, and its logit.

A table of passages is [n, 5]: a start and an end position in the prompt, a logit, and the start and
end of the passage's most suspect sentence.
"""

import numpy as np

from analyzers.detectors.marks import DISGUISED, Stretches

SPAN = 8  # a passage's logit is the highest mean of so many tokens in a row
HARMLESS_LOGIT = -4.0  # a shorter stretch is padded with this
# A passage is the range with the highest sum of logits above a level. That is EDGE and a share of
# its own logit, since the convolutions smear a high one further, but at least DROP below its own.
EDGE, EDGE_SHARE, DROP = -2.0, 0.3, 2.0
SENTENCE_BONUS = 25  # is added to that sum for an edge at the end of a sentence
GIVE_UP = 30  # it ends where that sum has fallen by so much, whatever follows
REACH = 256  # tokens that it may extend each way. A longer attack becomes several passages


def spans(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and end of each SPAN tokens in a row within stretches of these `lengths`."""
    counts = np.maximum(1, lengths - SPAN + 1)
    skipped = lengths - counts
    starts = np.arange(counts.sum()) + (skipped.cumsum() - skipped).repeat(counts)
    return starts, starts + np.minimum(lengths, SPAN).repeat(counts)


def find(logits: np.ndarray, stretches: Stretches, stops: np.ndarray, floor: float) -> np.ndarray:
    """Takes the most suspect span, extends it to a passage, and repeats that on what is left.

    `stops` says of each token but the last whether a sentence ends with it. Of the passages
    whose logit is below `floor`, which would be most of the work, only the highest is found.
    """
    starts, ends = spans(stretches.lengths)
    sums = np.append(0, logits.cumsum(dtype=np.float64))
    means = (sums[ends] - sums[starts] + HARMLESS_LOGIT * (SPAN - ends + starts)) / SPAN
    suspect = np.flatnonzero(means >= min(floor, means.max()))
    edges, found = np.append(stretches.starts, len(logits)), []
    taken, bonus = bytearray(len(logits)), SENTENCE_BONUS * np.pad(stops, 1)
    bonus[edges] = SENTENCE_BONUS
    for span in suspect[np.argsort(-means[suspect], kind="stable")].tolist():
        start, end = starts[span], ends[span]
        if taken.find(1, start, end) >= 0:
            continue
        stretch = edges.searchsorted(start, "right")
        low, high = max(edges[stretch - 1], start - REACH), min(edges[stretch], end + REACH)
        low = max(low, taken.rfind(1, low, start) + 1)
        high = at if (at := taken.find(1, end, high)) >= 0 else high
        top = start + logits[start:end].argmax()
        level = min(EDGE + EDGE_SHARE * means[span], means[span] - DROP)
        first = top - _extent(logits[low:top][::-1] - level, bonus[low : top + 1][::-1])
        last = top + 1 + _extent(logits[top + 1 : high] - level, bonus[top + 1 : high + 1])
        taken[first:last] = b"\1" * (last - first)
        inner = np.union1d(first + np.flatnonzero(bonus[first:last]), [first, last])
        core = inner[inner.searchsorted(top, "right") - 1 :][:2]
        shift = stretches.places[first] - first
        found.append((first + shift, last + shift, means[span], *core + shift))
    return np.array(found)


def _extent(gains: np.ndarray, bonus: np.ndarray) -> int:
    """How many of them have the highest sum, without crossing clearly harmless text."""
    sums = np.append(0, gains.cumsum())
    stop = np.append(np.maximum.accumulate(sums) - sums > GIVE_UP, True).argmax()
    return int((sums + bonus)[:stop].argmax())


def disguised(marks: np.ndarray) -> np.ndarray:
    """Text that hides its words is an attack for certain, whatever the model makes of it."""
    edges = np.flatnonzero(np.diff(marks & DISGUISED > 0, prepend=False, append=False))
    ranges = edges.reshape(-1, 2)
    return np.column_stack([ranges, np.full(len(ranges), np.inf), ranges])
