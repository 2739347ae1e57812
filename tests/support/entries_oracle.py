"""Attention tokens by their definition, in float64, from transformers' Q and K."""

import math
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

LOGIT_TOLERANCE = 1e-3
SCORE_FIELDS = {"token_positions", "attention_scores", "topk_logits", "logsumexp_candidates"}
SCORE_FIELDS |= {"topk_mass", "attention_probs"}


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def assert_entries_match(oracle, entries, prompt, output, *, layers, k=10, heads=None, window=0):
    assert entries
    by_layer = oracle.qk([*prompt, *output[:-1]], layers)
    for entry in entries:
        length = len(prompt) + entry.get("decode_step", entry.get("step"))
        rows = {n: _row(oracle, n, *by_layer[n], length, heads, window) for n in layers}
        assert entry["schema_version"] == 1
        if entry["mode"] == "fingerprint":
            logits = rows[min(layers)][0]
            _check_fingerprint(entry, logits, np.argsort(-logits)[: min(k, window or k)])
            continue
        assert list(entry["layers"]) == [str(layer) for layer in sorted(layers)]
        for layer, (logits, attention) in rows.items():
            _check_scores(entry["layers"][str(layer)], logits, attention, k)
        assert entry["layer_id"] == max(layers)
        assert {name: entry[name] for name in SCORE_FIELDS} == entry["layers"][str(max(layers))]
        _check_summary(entry, rows[max(layers)][0])


def _row(oracle, layer, q, k, scale, length, heads, window):
    """The candidates' mean logits and the true mean attention, for the query at `length` - 1."""
    heads = range(len(q)) if heads is None else heads
    keys = [k[head * len(k) // len(q), :length].double().numpy() for head in heads]
    queries = [q[head, length - 1].double().numpy() for head in heads]
    logits = scale * np.array([key @ query for key, query in zip(keys, queries, strict=True)])
    logits[:, : -oracle.reach[layer]] = -np.inf
    biases = 0 if (mask := oracle.mask(layer)) is None else mask[length - 1, :length].numpy()
    sinks = [oracle.sink(layer, head) for head in heads]
    attention = softmax(np.column_stack([logits + biases, sinks]))[:, :-1].mean(0)
    mean = logits.mean(0)
    if window:
        mean[:-window] = -np.inf
    return mean, attention


def _check_scores(scores, logits, attention, k):
    positions = scores["token_positions"]
    best = np.sort(logits[np.isfinite(logits)])[::-1][:k]
    assert set(scores) == SCORE_FIELDS
    assert len(set(positions)) == len(positions) == len(best)
    # Rounding may swap two positions whose logits are all but equal.
    assert logits[positions] == pytest.approx(best, abs=1e-4)
    assert scores["topk_logits"] == pytest.approx(best, abs=LOGIT_TOLERANCE)
    assert scores["attention_scores"] == pytest.approx(softmax(best), abs=1e-4)
    assert scores["logsumexp_candidates"] == pytest.approx(
        np.logaddexp.reduce(logits), abs=LOGIT_TOLERANCE
    )
    assert scores["topk_mass"] == pytest.approx(softmax(logits)[positions].sum(), abs=1e-4)
    assert scores["attention_probs"] == pytest.approx(attention[positions], abs=1e-4)


def _histogram(logits, positions):
    bins = np.zeros(16)
    for position, score in zip(positions, softmax(logits[positions]), strict=True):
        bins[min(15, int(math.log2(len(logits) - position)))] += score
    return bins


def _check_fingerprint(entry, logits, positions):
    bins = _histogram(logits, positions)
    local, mid, far = bins[:3].sum(), bins[3:8].sum(), bins[8:].sum()
    entropy = -(bins * np.log(bins + 1e-9)).sum() / math.log(16)
    assert entry["fingerprint"] == pytest.approx([local, mid, far, entropy, *bins], abs=1e-4)
    zones = {"syntax_floor": local > 0.6, "semantic_bridge": mid > 0.4, "long_range": far > 0.3}
    zones |= {"diffuse": entropy > 0.8, "unknown": True}
    assert entry["manifold"] == next(zone for zone in zones if zones[zone])
    assert set(entry) == {
        "schema_version",
        "mode",
        "think_phase",
        "step",
        "fingerprint",
        "manifold",
    }


def _check_summary(entry, logits):
    positions, summary = entry["token_positions"], dict(entry["fingerprint"])
    assert summary.pop("histogram") == pytest.approx(_histogram(logits, positions), abs=1e-4)
    scores, masses = softmax(logits[positions]), Counter()
    for position, score in zip(positions, scores, strict=True):
        distance = len(logits) - position
        masses["local" if distance <= 16 else "mid" if distance <= 256 else "long"] += score
    tops = [set(layer["token_positions"][:5]) for layer in entry["layers"].values()]
    shared = [len(a & b) / 5 for a, b in combinations(tops, 2)]
    expected = {f"{name}_mass": masses[name] for name in ("local", "mid", "long")}
    expected["entropy"] = -sum(score * math.log2(score) for score in scores if score)
    expected["hubness"] = sum(sorted(scores)[-3:])
    expected["consensus"] = np.mean(shared) if shared else 0
    assert summary == pytest.approx(expected, abs=3e-4)
    # By the masses that were just checked: one within rounding of a half may fall either way.
    zones = {"syntax_floor": summary["local_mass"], "semantic_bridge": summary["mid_mass"]}
    zones |= {"long_range": summary["long_mass"], "diffuse": 1}
    assert entry["manifold_zone"] == next(zone for zone in zones if zones[zone] > 0.5)
