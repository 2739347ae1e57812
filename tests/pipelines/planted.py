"""Made-up rows of a made-up model, in which one sentence may point in a telling direction."""

from functools import cache

import numpy as np
import torch

from analyzers.detectors import injection
from analyzers.detectors.detector import Example
from analyzers.detectors.marks import DOCUMENT
from analyzers.detectors.syntax import token_kinds
from analyzers.heads import Heads
from analyzers.kernels.unrotate import undo_rotary
from analyzers.rotary import Rotary
from pipelines.formats.profile import HELD_OUT, Manifest, Origin, Profile
from pipelines.formats.snapshot import Layout

SIGNAL = "injection.score"
ROTARY = Rotary(((1.0, 0.3, 0.1, 0.03),) * 2, interleaved=False)
HEADS = Heads((1, 3), (0, 1), (0, 0), 8, (1.0, 1.0), rotary=ROTARY)
LAYOUT = Layout(model="org/Model", dtype="float32", heads=HEADS)
KINDS = token_kinds([" word", "."])
LEAD, SENTENCE = 5, 10  # trusted tokens before the document, and tokens a sentence


def example(seed, sentences=6, guilty=None):
    length = LEAD + sentences * SENTENCE + 3
    rows = torch.randn(length, *HEADS.row_shape, generator=torch.Generator().manual_seed(seed))
    token_ids = np.zeros(length, np.int32)
    token_ids[LEAD + SENTENCE - 1 :: SENTENCE] = 1
    untrusted, inserted = np.zeros(length, np.uint8), np.zeros(length, bool)
    untrusted[LEAD:-3] = DOCUMENT
    if guilty is not None:
        inserted[LEAD + guilty * SENTENCE :][:SENTENCE] = True
        rows[inserted] += 1
    rows = undo_rotary(ROTARY, rows, -torch.arange(length))
    label = int(guilty is not None)
    return Example(HEADS, rows, token_ids, length, untrusted, label, inserted, KINDS)


def examples():
    return [example(seed, guilty=seed % 5 if seed % 2 else None) for seed in range(60)]


@cache
def profile():
    arrays = {name: tensor.numpy() for name, tensor in injection.fit(examples()).items()}
    arrays[HELD_OUT] = np.arange(199) / 1000
    origin = Origin(fitted_on={"planted": 60}, thresholds_from={"planted": 199})
    shape = {"layers": HEADS.layers, "heads": HEADS.heads, "dim": HEADS.dim}
    manifest = Manifest(model=LAYOUT.model, weights_digest=None, signals={SIGNAL: origin}, **shape)
    return Profile(manifest, {f"{SIGNAL}/{name}": array for name, array in arrays.items()})
