"""What a replica tells its engine's worker, which is another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

# The variable that holds the config. In vLLM's `additional_config` it would void the compile cache.
CAPTURE_VARIABLE = "_HEADWATCH_CAPTURE"

# Keys of a request's `extra_args`, which vLLM passes on to the worker.
TAG = "headwatch"  # the sequence's id. The replica hears nothing of a request without one
PATIENCE = "headwatch_patience"  # for how many seconds new rows may wait for a spare page
BIASES = "headwatch_biases"  # a pair: the id by which later biases are added, and a list of `Bias`


class CaptureConfig(BaseModel, frozen=True):
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    interval: int
    spare_bytes: int  # of spare pages. This size and the next two are for all ranks together
    shadow_bytes: int | None = None  # None for no limit
    preallocated_bytes: int = 0  # of the shadow with its spare pages, before any request comes
    folder: Path  # private to the replica
    biased_layers: tuple[int, ...] = ()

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
