"""Attention tokens as a response holds them: one JSON entry a recorded step, in SGLang's format."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import orjson
import torch
from pydantic import BaseModel

from analyzers.attention_tokens import Bias, TopKeys, top_tokens
from analyzers.heads import to_device
from analyzers.history import History
from analyzers.signals.fingerprint import manifold

ZONES = {"local_mass": "syntax_floor", "mid_mass": "semantic_bridge", "long_mass": "long_range"}


class EntryRequest(BaseModel):
    """The entries that are wanted of a segment. It travels with the rows, as JSON."""

    prompt_length: int
    phases: dict[int, str]  # the `think_phase` of each step to record
    top_k: int
    layers: tuple[int, ...]  # in rising order
    heads: tuple[int, ...]
    window: int
    fingerprint_mode: bool
    biases: list[Bias]


class Entry(NamedTuple):
    step: int
    json: bytes
    fingerprint: dict[str, Any] | None  # in fingerprint mode, what a sidecar gets


def search(request: EntryRequest, history: History, rows: torch.Tensor) -> TopKeys:
    """The top keys of each requested step's query. `rows` were just appended to `history`."""
    positions = [request.prompt_length + step - 1 for step in request.phases]
    places = to_device(positions, rows.device) - (history.length - len(rows))
    queries, keys = history.heads.split(rows)[0][places], history.keys()
    options = request.top_k, request.heads, request.window, request.biases
    return top_tokens(history.heads, queries, positions, keys, *options)


def write_entries(request: EntryRequest, watched: tuple[int, ...], top: TopKeys) -> Iterator[Entry]:
    positions, logits, scores, probs, normaliser, fingerprint = (each.numpy() for each in top)
    masses = np.exp(logits - normaliser[..., None]).sum(-1).clip(max=1)
    places = {layer: watched.index(layer) for layer in request.layers}
    shallowest, deepest = request.layers[0], request.layers[-1]
    for n, (step, phase) in enumerate(request.phases.items()):
        entry: dict[str, Any] = {"schema_version": 1, "think_phase": phase}
        length, message = request.prompt_length + step, None
        if request.fingerprint_mode:
            numbers = fingerprint[places[shallowest], n].tolist()
            entry |= {"mode": "fingerprint", "step": step, "fingerprint": numbers}
            entry["manifold"] = manifold(numbers)
            message = {"vector": numbers, "manifold": entry["manifold"]}
        else:
            counts = (logits[:, n] > -np.inf).sum(-1)  # a query may have fewer candidates than k
            layers = {
                str(layer): {
                    "token_positions": positions[i, n, :k],
                    "attention_scores": scores[i, n, :k],
                    "topk_logits": logits[i, n, :k],
                    "logsumexp_candidates": normaliser[i, n],
                    "topk_mass": masses[i, n],
                    "attention_probs": probs[i, n, :k],
                }
                for (layer, i), k in zip(places.items(), counts[[*places.values()]], strict=True)
            }
            summary = _summary([*layers.values()], length, fingerprint[places[deepest], n, 4:])
            zone = next((zone for mass, zone in ZONES.items() if summary[mass] > 0.5), "diffuse")
            entry |= {"mode": "raw", "decode_step": step, "layer_id": deepest, "layers": layers}
            entry |= {**layers[str(deepest)], "fingerprint": summary, "manifold_zone": zone}
        yield Entry(step, orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY), message)


def _summary(layers: list[dict[str, Any]], length: int, histogram: np.ndarray) -> dict[str, Any]:
    """What a raw entry calls its fingerprint. It describes the deepest layer, which is last."""
    scores = layers[-1]["attention_scores"].astype(float)
    zones = np.searchsorted([16, 256], length - layers[-1]["token_positions"])
    tops = [set(layer["token_positions"][:5].tolist()) for layer in layers]
    shared = [len(one & other) / 5 for one, other in combinations(tops, 2)]
    numbers = {
        **dict(zip(ZONES, np.bincount(zones, scores, 3), strict=True)),
        "entropy": abs(scores @ np.log2(scores, where=scores > 0, out=np.zeros_like(scores))),
        "hubness": scores[:3].sum(),
        "consensus": sum(shared) / max(1, len(shared)),
    }
    rounded = {name: round(float(number), 4) for name, number in numbers.items()}
    return {"histogram": histogram.astype(float).round(6), **rounded}
