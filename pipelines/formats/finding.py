"""The finding: what the analyzers say of one window."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from analyzers.catalog import SIGNALS, find_signal
from analyzers.signals.fingerprint import manifold
from analyzers.signals.spectra import trend_name


class Reading(NamedTuple):
    """A signal's value, and the layer and head that it comes from where there is one."""

    value: float
    layer: int | None = None
    head: int | None = None
    evidence: dict[str, int] | None = None  # the `start` and `end` of the tokens that caused it


@dataclass
class Finding:
    sequence: str
    step: int
    length: int
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    # Each signal by name, as a scalar or [layers, heads]; NaN or absent if it is undefined. Also
    # "singular_values", "fingerprint", and a detector's evidence and passages: see `Detector`.
    values: dict[str, np.ndarray]
    incomplete: bool = False  # a plug-in has failed on it or on an earlier window

    def __getstate__(self) -> dict[str, Any]:
        """Arrays go as bytes. Ray is slow on small ones, and its views pin the whole message."""
        values = {name: (a.shape, a.dtype.str, a.tobytes()) for name, a in self.values.items()}
        return self.__dict__ | {"values": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = {name: np.ndarray(*parts) for name, parts in state["values"].items()}
        self.__dict__.update(state, values=values)

    def read(self, name: str, layer: int | None = None, head: int | None = None) -> Reading | None:
        """A signal over all watched heads, or over those of one layer or head number."""
        values, over_heads = (
            self.values.get(name),
            SIGNALS[name].over_heads if name in SIGNALS else None,
        )
        if values is None:
            return None
        chosen = np.isfinite(values)
        if over_heads is None:
            return Reading(float(values), evidence=self._evidence(name)) if chosen else None
        if layer is not None:
            chosen &= np.equal(self.layers, layer)[:, None]
        if head is not None:
            chosen &= np.equal(self.heads, head)
        if not chosen.any():
            return None
        if over_heads == "mean":
            return Reading(float(values[chosen].mean()), layer, head)
        order = np.abs(values) if over_heads == "steepest" else values
        i, j = divmod(int(np.where(chosen, order, -np.inf).argmax()), len(self.heads))
        return Reading(float(values[i, j]), self.layers[i], self.heads[j])

    def forget_detectors(self) -> None:
        """Make the signals that need a profile undefined, also in the cached `signals`."""
        needy = [name for name in self.values if (s := find_signal(name)) and s.needs_profile]
        self.values = self.values | dict.fromkeys(needy, np.array(np.nan))
        vars(self).pop("signals", None)

    def take_passages(self) -> dict[str, np.ndarray]:
        """Removes them, since a report keeps only those that fire a rule."""
        names = [name for name in SIGNALS if f"{name}.passages" in self.values]
        return {name: self.values.pop(f"{name}.passages") for name in names}

    @property
    def signal_names(self) -> list[str]:
        """The built-in signals, and then those of probes and plug-ins."""
        return [*SIGNALS, *(n for n in self.values if n not in SIGNALS and find_signal(n))]

    def _evidence(self, name: str) -> dict[str, int] | None:
        start, end = self.values.get(f"{name}.evidence", (0, 0))
        return {"start": int(start), "end": int(end)} if start < end else None

    @cached_property
    def signals(self) -> dict[str, float | None]:
        readings = {name: self.read(name) for name in self.signal_names}
        return {name: reading.value if reading else None for name, reading in readings.items()}

    @property
    def nbytes(self) -> int:
        """The size of its arrays, with an estimate of Python's overhead for each."""
        return sum(array.nbytes + 384 for array in self.values.values())

    def to_json(self) -> dict[str, Any]:
        """The finding as one of a report's `windows`."""
        values = {name: array.tolist() for name, array in self.values.items()}
        heads = [
            {
                "layer": layer,
                "head": head,
                "singular_values": values["singular_values"][i][j],
                "ratio": values["svd.ratio"][i][j],
                "slope": values["svd.trend"][i][j],
                "trend": trend_name(values["svd.trend"][i][j]),
                "lsh_fraction": values["lsh.fraction"][i][j],
                "lsh_mass": values["lsh.mass"][i][j],
            }
            for i, layer in enumerate(self.layers)
            for j, head in enumerate(self.heads)
        ]
        return {
            "step": self.step,
            "length": self.length,
            "signals": self.signals,
            "fingerprint": values["fingerprint"],
            "manifold": manifold(values["fingerprint"]),
            "heads": heads,
        }
