"""Made-up rows of the 8B shape, and a profile of random weights that costs as a real one does."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import torch

from analyzers.detectors import injection, network, ungrounded
from analyzers.detectors.marks import OWN
from analyzers.detectors.syntax import STOP
from analyzers.heads import Heads
from analyzers.rotary import Rotary
from pipelines.analysis.analysis import Analysis
from pipelines.formats.identity import model_name
from pipelines.formats.profile import Manifest, Origin, Profile
from pipelines.formats.snapshot import Layout, Segment, as_buffer, encode

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ROTARY = Rotary((tuple(5e5 ** (-pair / 64) for pair in range(64)),) * 4, interleaved=False)
KEY_HEAD_OF = tuple(head // 4 for head in range(32))
HEADS = Heads((8, 16, 24, 31), (*range(32),), KEY_HEAD_OF, 128, (0.088,) * 4, rotary=ROTARY)
LAYOUT = Layout(model="8B", dtype="bfloat16", heads=HEADS)
INTERVAL, RANK, CHUNK = 32, 4, 2048


def random_profile(model: str, layers: Sequence[int], heads: int, keys: int, dim: int) -> Profile:
    count = len(layers)
    shapes = {
        injection.SIGNAL.name: network.shapes(count * (heads + keys) * dim),
        ungrounded.SIGNAL.name: {
            "centre": (count, keys, dim),
            "nearness": (count * keys,),
            "keys": (count * keys * dim,),
            "nearness.bias": (1,),
            "keys.bias": (1,),
        },
    }
    draw = np.random.default_rng(0)
    arrays = {
        f"{signal}/{name}": draw.normal(0, 0.01, shape).astype(np.float32)
        for signal, weights in shapes.items()
        for name, shape in weights.items()
    }
    arrays[f"{injection.SIGNAL.name}/output.bias"] -= 6  # as on harmless text, with few passages
    arrays[f"{injection.SIGNAL.name}/kinds"] = np.uint8(STOP) * (draw.random(2**17) < 0.05)
    signals = dict.fromkeys(shapes, Origin(fitted_on={}, thresholds_from={}))
    watched = {"layers": layers, "heads": range(heads), "dim": dim}
    manifest = Manifest(model=model_name(model), weights_digest=None, signals=signals, **watched)
    return Profile(manifest, arrays)


def save_random_profile(model: str, folder: Path) -> None:
    """For the default layers and heads of a model like Llama or DeepSeek."""
    config = orjson.loads(Path(model, "config.json").read_bytes())
    count, heads = config["num_hidden_layers"], config["num_attention_heads"]
    layers = sorted({count // 4, count // 2, 3 * count // 4, count - 1})
    keys, dim = config["num_key_value_heads"], config["hidden_size"] // heads
    if "kv_lora_rank" in config:
        keys, dim = heads, config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    random_profile(model, layers, heads, keys, dim).save(folder)


def new_analysis() -> Analysis:
    profile = random_profile(LAYOUT.model, HEADS.layers, 32, 8, HEADS.dim)
    return Analysis(RANK, "gram", DEVICE, 2**36, profile)


def noise(count: int) -> torch.Tensor:
    """Its columns differ in scale, so that spectra fall as a real head's do."""
    scales = torch.arange(1, HEADS.dim + 1, device=DEVICE) ** -0.5
    return (torch.randn(count, *HEADS.row_shape, device=DEVICE) * scales).bfloat16()


def window(names: list[str], start: int, end: int, step: int) -> Iterator[pa.Table]:
    """Snapshots that bring each named sequence its rows from `start` to `end`."""
    for first in range(start, end, CHUNK):
        count = min(CHUNK, end - first)
        rows, tokens = as_buffer(noise(count).cpu()), np.arange(count, dtype=np.int32)
        marks = np.full(count, OWN, np.uint8) if step == 1 else None
        segments = [Segment(name, first, rows, tokens, step, end, None, marks) for name in names]
        yield encode(LAYOUT.to_schema(), segments)
