"""What a replica tells its engine's worker, which is another process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import BaseModel

# Not in vLLM's `additional_config`, which is part of the key of its compilation cache.
CAPTURE_VARIABLE = "_HEADWATCH_CAPTURE"


class Capture(BaseModel, frozen=True):
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    interval: int
    ring_bytes: int
    shadow_bytes: int | None = None  # no limit. Both sizes are for all ranks together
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
        """Keep why the worker could not start: vLLM tells the replica only that it did not."""
        try:
            yield
        except Exception as error:
            self.error_file.write_text(str(error))
            raise
