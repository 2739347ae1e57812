"""What a replica tells its engine's worker, which is another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from pydantic import BaseModel, Field

# Not in vLLM's `additional_config`, which is part of the key of its compilation cache.
CAPTURE_VARIABLE = "_HEADWATCH_CAPTURE"

# Keys of a request's `extra_args`, which vLLM passes on to the worker.
TAG = "headwatch"  # the sequence's id. The rows of a request without one are not shipped
BIASES = "headwatch_biases"  # the id under which later biases come, and a list of `Bias`
REPLAY = "headwatch_replay"  # true for a replay, which is paced by its bytes and shares no pieces


class CaptureConfig(BaseModel, frozen=True):
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    interval: int
    arena_bytes: int  # this and the next three are for all ranks together
    kept_bytes: int = 0  # of shared pieces, in the relay
    shadow_bytes: int | None = None  # no limit
    taken_at_start: int = 0  # at most, of the shadow's memory and again of the arena's
    folder: Path  # private to the replica
    biased_layers: tuple[int, ...] = ()
    salt: str = Field(default_factory=lambda: uuid4().hex)  # of the pieces' keys

    @property
    def address(self) -> str:
        return str(self.folder / "snapshots")

    @property
    def error_file(self) -> Path:
        return self.folder / "error"

    @contextmanager
    def passing_errors_on(self) -> Iterator[None]:
        """Keep why the worker could not start: vLLM tells the replica only that it did not."""
        try:
            yield
        except Exception as error:
            self.error_file.write_text(str(error))
            raise
