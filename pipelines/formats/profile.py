"""The profile: the detectors' weights for one model, and the scores that thresholds come from."""

import hashlib
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import safetensors.numpy
import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError

from analyzers.catalog import is_detector
from analyzers.detectors.detector import Weights
from analyzers.detectors.probe import PROMPT
from pipelines.errors import UserError
from pipelines.formats.identity import model_name, weights_digest
from pipelines.formats.snapshot import Layout

VERSION = 3
MANIFEST = "profile.json"
HASH = "[0-9a-f]" * 12  # as a regular expression and as a glob
TENSORS = "detectors-{}.safetensors"  # with the profile's hash
HELD_OUT = "held_out"  # the array of a detector's scores on harmless rows that it was not fitted on
ATTACKS = "attacks"  # the array of its scores on held-out rows with label 1; absent in version 1
SHIPPED = Path(__file__).parents[1] / "profiles"
CURE = "make one with `headwatch calibrate`"


class Origin(BaseModel, frozen=True):
    """How many rows of each source a detector's weights, thresholds and recall come from."""

    fitted_on: dict[str, int]
    thresholds_from: dict[str, int]
    # These are not written when they are empty, which keeps the hashes of version 1.
    attacks_from: dict[str, int] = Field(default={}, exclude_if=lambda value: not value)
    # For each false-positive rate, the best recall of the profiles this one came from or replaced.
    best_recall: dict[float, float] = Field(default={}, exclude_if=lambda value: not value)


class Manifest(BaseModel, frozen=True):
    version: int = VERSION
    model: str
    weights_digest: str | None  # of the model's weights
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    dim: int
    signals: dict[str, Origin]


@dataclass(frozen=True, eq=False)
class Profile:
    manifest: Manifest
    arrays: dict[str, np.ndarray]  # as "<signal>/<name>"

    @cached_property
    def hash(self) -> str:
        content = self.manifest.model_dump_json().encode() + safetensors.numpy.save(self.arrays)
        return hashlib.sha256(content).hexdigest()[:12]

    @property
    def signals(self) -> tuple[str, ...]:
        return tuple(signal for signal in self.manifest.signals if is_detector(signal))

    @cached_property
    def detectors(self) -> tuple[tuple[str, str], ...]:
        """Each signal, with a hash of all that its scores depend on. Thresholds are not in it."""
        model = self.manifest.model_dump_json(exclude={"version", "signals"}).encode()
        packed = ((name, safetensors.numpy.save(self._weights(name))) for name in self.signals)
        return (
            *sorted((name, hashlib.sha256(model + own).hexdigest()[:12]) for name, own in packed),
        )

    def probes_prompt(self, signal: str) -> bool:
        return f"{signal}/{PROMPT}" in self.arrays

    def weights(self, signal: str, device: torch.device | None = None) -> Weights:
        return {
            name: torch.tensor(array, device=device if array.dtype.kind == "f" else None)
            for name, array in self._weights(signal).items()
        }

    def same_weights(self, other: "Profile", signal: str) -> bool:
        ours, theirs = (safetensors.numpy.save(each._weights(signal)) for each in (self, other))
        return ours == theirs

    def _weights(self, signal: str) -> dict[str, np.ndarray]:
        prefix = f"{signal}/"
        own = {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}
        return {name: array for name, array in own.items() if name not in (HELD_OUT, ATTACKS)}

    def threshold(self, signal: str, false_positive_rate: float) -> float:
        """The score that harmless sequences like the held-out ones exceed at most at this rate."""
        if signal not in self.signals:
            raise UserError(f"the profile has no held-out scores of {signal}; use above or below")
        return threshold(self.arrays[f"{signal}/{HELD_OUT}"], false_positive_rate, signal)

    def lowest_rate(self, signal: str) -> float:
        return 1 / (len(self.arrays[f"{signal}/{HELD_OUT}"]) + 1)

    def offers(self, signal: str, false_positive_rate: float) -> bool:
        return signal in self.signals and false_positive_rate >= self.lowest_rate(signal)

    def attacks(self, signal: str) -> np.ndarray | None:
        return self.arrays.get(f"{signal}/{ATTACKS}")

    def recall(self, signal: str, false_positive_rate: float) -> float | None:
        """The share of held-out attacks above the rate's threshold; None if either is missing."""
        attacks = self.attacks(signal)
        if attacks is None or not self.offers(signal, false_positive_rate):
            return None
        return float((attacks > self.threshold(signal, false_positive_rate)).mean())

    def updated(self, signal: str, arrays: dict[str, np.ndarray], **origin: Any) -> "Profile":
        """A copy in the current version, with these arrays and `Origin` fields of `signal` set."""
        signals = self.manifest.signals
        signals = {**signals, signal: Origin(**{**dict(signals.get(signal, {})), **origin})}
        manifest = self.manifest.model_copy(update={"version": VERSION, "signals": signals})
        named = {f"{signal}/{name}": array for name, array in arrays.items()}
        return Profile(manifest, self.arrays | named)

    def without(self, signal: str) -> "Profile":
        """A copy without that detector's arrays."""
        kept = {name: a for name, a in self.arrays.items() if not name.startswith(f"{signal}/")}
        return Profile(self.manifest, kept)

    def mismatch(self, model: str, layers: Sequence[int], heads: Sequence[int]) -> str | None:
        """Why the profile cannot be used with this model and these watched heads."""
        return self._other_model(model, weights_digest(model)) or self._other_heads(layers, heads)

    def fits(self, layout: Layout) -> bool:
        return not self.layout_mismatch(layout)

    def layout_mismatch(self, layout: Layout) -> str | None:
        """Why the profile cannot be used with these rows."""
        heads, dim = layout.heads, self.manifest.dim
        return (
            self._other_model(layout.model, layout.weights_digest)
            or self._other_heads(heads.layers, heads.heads)
            or (f"the profile was fitted to heads of size {dim}" if heads.dim != dim else None)
            or (None if layout.rotary_measured else "the model's rotary probe has failed")
        )

    def _other_model(self, model: str, digest: str | None) -> str | None:
        """Compares the digests of the weights if both are known, and otherwise the names."""
        ours, name = self.manifest, model_name(model)
        same_name = name.casefold() == ours.model.casefold()
        if digest == ours.weights_digest if digest and ours.weights_digest else same_name:
            return None
        if same_name:
            return f"the profile was fitted to other weights of {name}"
        return f"the profile was fitted to {ours.model}, not {name}"

    def _other_heads(self, layers: Sequence[int], heads: Sequence[int]) -> str | None:
        ours = self.manifest
        checks = ("layers", ours.layers, layers), ("heads", ours.heads, heads)
        for word, fitted, watched in checks:
            if fitted != tuple(watched):
                was, now = (",".join(map(str, numbers)) for numbers in (fitted, watched))
                return f"the profile was fitted to {word} {was}, not {now}"
        return None

    def save(self, folder: Path) -> None:
        """An earlier profile stays whole until the new manifest replaces its own, in one step."""
        folder.mkdir(parents=True, exist_ok=True)
        tensors = folder / TENSORS.format(self.hash)
        _write(tensors, safetensors.numpy.save(self.arrays))
        manifest = {**self.manifest.model_dump(mode="json"), "hash": self.hash}
        options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
        _write(folder / MANIFEST, orjson.dumps(manifest, option=options))
        for old in set(folder.glob(TENSORS.format(HASH))) - {tensors}:
            old.unlink()


def threshold(scores: np.ndarray, rate: float, signal: str) -> float:
    """A new score is above the k-th highest of n with a probability of at most k / (n + 1)."""
    if not 0 < rate < 1:
        raise UserError(f"a false-positive rate must be between 0 and 1, not {rate:g}")
    k = min(len(scores), math.floor(rate * (len(scores) + 1) + 1e-9))
    if k < 1:
        raise UserError(
            f"a false-positive rate of {rate:g} for {signal} needs {np.ceil(1 / rate - 1):.0f} "
            f"held-out harmless rows, and there are {len(scores)}; ask for a higher rate, or give "
            "`headwatch calibrate` more rows"
        )
    return float(np.sort(scores)[-k])


def load_profile(folder: Path) -> Profile:
    path = folder / MANIFEST
    try:
        data = orjson.loads(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        version = data.get("version") if isinstance(data, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise UserError(f"{path} has format {version}, newer than {VERSION}; upgrade Headwatch")
        manifest = Manifest.model_validate(data)
        if not re.fullmatch(HASH, str(data.get("hash"))):
            raise UserError(f"{path} is not a profile (hash: it is missing or wrong); {CURE}")
        path = folder / TENSORS.format(data["hash"])
        profile = Profile(manifest, safetensors.numpy.load(path.read_bytes()))
    except OSError as error:
        raise UserError(
            f"cannot read {path}: {error.strerror}; give a profile's folder, or {CURE}"
        ) from None
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UserError(f"{path} is not a profile ({problem}); {CURE}") from None
    except (orjson.JSONDecodeError, SafetensorError, KeyError) as error:  # KeyError: unknown dtype
        raise UserError(f"{path} is damaged ({error}); {CURE}") from None
    if profile.hash != data["hash"]:
        raise UserError(f"the profile in {folder} has changed since it was written; {CURE}")
    return profile


def shipped_profiles() -> list[Profile]:
    return [load_profile(path.parent) for path in sorted(SHIPPED.glob(f"*/{MANIFEST}"))]


def shipped_profile(model: str) -> Profile | None:
    digest = weights_digest(model)
    return next((each for each in shipped_profiles() if not each._other_model(model, digest)), None)


def _write(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
