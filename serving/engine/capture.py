"""What a replica tells its engine's worker, which is another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from pydantic import BaseModel, Field

# The variable that holds the config. In vLLM's `additional_config` it would void the compile cache.
CAPTURE_VARIABLE = "_HEADWATCH_CAPTURE"

# Keys of a request's `extra_args`, which vLLM passes on to the worker.
TAG = "headwatch"  # the sequence's id. The rows of a request without one are not shipped
BIASES = "headwatch_biases"  # a pair: the id by which later biases are added, and a list of `Bias`
REPLAY = "headwatch_replay"  # true for a replay, whose rows are never sent as pieces


class CaptureConfig(BaseModel, frozen=True):
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    interval: int
    arena_bytes: int  # this size and the next three are for all ranks together
    piece_bytes: int = 0  # of the pieces that the relay keeps
    shadow_bytes: int | None = None  # None for no limit
    preallocated_bytes: int = 0  # of the shadow, and of the arena, before any request comes
    folder: Path  # private to the replica
    biased_layers: tuple[int, ...] = ()
    salt: str = Field(default_factory=lambda: uuid4().hex)  # goes into the pieces' keys

    @property
    def address(self) -> str:
        return str(self.folder / "snapshots")

    @property
    def error_file(self) -> Path:
        return self.folder / "error"

    @contextmanager
    def passing_errors_on(self) -> Iterator[None]:
        """Writes an error to `error_file`, as vLLM tells the replica only that the start failed."""
        try:
            yield
        except Exception as error:
            self.error_file.write_text(str(error))
            raise
