"""What an analyzer declares about each number that a policy may use."""

from dataclasses import dataclass
from typing import Literal

SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.0)


@dataclass(frozen=True)
class Signal:
    name: str
    # How the heads' values are reduced to one for the window. None: it is not measured by head.
    over_heads: Literal["maximum", "mean", "steepest"] | None = None
    buckets: tuple[float, ...] = SHARES  # the upper bounds in its Prometheus histogram
    needs_profile: bool = False
    step_one: bool = False  # it is judged at step 1, and null at later steps
    has_passages: bool = False  # it says which text caused it, so a rule can cut that out
