"""Takes a sequence's tokens straight from vLLM's output handler.

Waking the sequence's reader for each would add a round of the event loop to every token's way. The
reader still gets the last output and any error, so vLLM ends and aborts the request as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from vllm.v1.engine.output_processor import RequestOutputCollector

from pipelines.log import logger

Take = Callable[[Any], None]
_TAKE: ContextVar[Take | None] = ContextVar("take", default=None)


@contextmanager
def taking_outputs(take: Take) -> Iterator[None]:
    """For the request that this task gives to the engine within the block."""
    token = _TAKE.set(take)
    try:
        yield
    finally:
        _TAKE.reset(token)


class Collector(RequestOutputCollector):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.take = _TAKE.get()

    def put(self, output: Any) -> None:
        if not self.take or isinstance(output, Exception) or output.finished:
            self.take = None
            return super().put(output)
        try:
            self.take(output)
        except Exception as error:  # which would end the handler, and so every request
            logger.exception("Request %s could not take its output", self.request_id)
            self.put(error)
