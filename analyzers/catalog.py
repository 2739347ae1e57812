"""All signals by name: the built-in ones, those of installed plug-ins, and users' probes."""

from functools import cache

from analyzers.detectors import injection, probe, ungrounded
from analyzers.detectors.detector import Detector
from analyzers.plugins import Plugin, load_plugins
from analyzers.signal import Signal
from analyzers.signals import fingerprint, repetition, sparsity, spectra, tools

# Each module has SIGNALS and `measure(windows)`, which returns tensors by name, batch first.
ANALYZERS = (spectra, sparsity, fingerprint, repetition, tools)

# A detector needs a profile. Each module has what `Detector` lists. Listing it here is all that
# profiles, `headwatch calibrate` and `headwatch eval` need.
_DETECTORS: tuple[Detector, ...] = (injection, ungrounded)
DETECTORS = {detector.SIGNAL.name: detector for detector in _DETECTORS}

SIGNALS = {signal.name: signal for analyzer in ANALYZERS for signal in analyzer.SIGNALS}
SIGNALS |= {name: detector.SIGNAL for name, detector in DETECTORS.items()}


@cache
def plugins() -> list[Plugin]:
    """They are loaded on first use, since they import this package."""
    return load_plugins(SIGNALS)


@cache
def installed_signals() -> dict[str, Signal]:
    return SIGNALS | {signal.name: signal for plugin in plugins() for signal in plugin.signals}


def is_detector(name: str) -> bool:
    return name in DETECTORS or bool(probe.NAME.fullmatch(name))


def detector_of(name: str) -> Detector:
    return DETECTORS.get(name) or probe.Probe(name)


def find_signal(name: str) -> Signal | None:
    """Any well-formed name of a probe is found. Only a profile can tell whether it exists."""
    return detector_of(name).SIGNAL if is_detector(name) else installed_signals().get(name)
