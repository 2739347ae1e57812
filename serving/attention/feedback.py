"""Reads the sidecar's feedback, and offers it to every replica.

One actor does so for all. A PUSH socket deals its messages out among its peers, so replicas that
each read their own would get one another's, and in no order.
"""

import asyncio
from collections import Counter as Tally
from typing import Annotated, Any, Literal, get_args

import zmq
import zmq.asyncio
from prometheus_client import Counter, Metric
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from pipelines.actors import metrics
from pipelines.actors.calls import ask_all, for_large_messages, handle_of
from pipelines.actors.watchdog import die_if_stalled
from serving.attention.options import Biases, Whole

BATCH = 100
MAX_MESSAGE_BYTES = 4 * 2**20
TIMEOUT_SECONDS = 2
Outcome = Literal["applied", "ignored", "stale", "unknown_request", "malformed"]


def _either(flat: str | None, nested: str) -> Any:
    path = AliasPath("control", nested)
    return Field(None, validation_alias=AliasChoices(path, flat) if flat else path)


class Feedback(BaseModel):
    """In either of its forms. Zones, hubs and anchors change nothing, and are not read."""

    request_id: str
    schema_version: Literal[1] | None = None
    seq: Whole | None = None
    layers: list[Whole] | None = _either("next_capture_layers", "next_capture_layer_ids")
    biases: Biases | None = _either("suggested_biases", "attention_biases")
    stride: Annotated[Whole, Field(ge=1)] | None = _either(None, "attention_stride")
    max_entries: Annotated[Whole, Field(ge=0)] | None = _either(None, "max_attention_steps")
    fingerprint_max_steps: Annotated[Whole, Field(ge=0)] | None = _either(
        None, "fingerprint_max_steps"
    )
    fingerprint_mode: bool | None = _either(None, "fingerprint_mode")


def connect(context: zmq.Context, kind: int, address: str) -> Any:
    """It connects in the background, whenever the sidecar is there."""
    socket = context.socket(kind)
    socket.linger, socket.ipv6, socket.sndhwm = 0, "[" in address, 10_000
    socket.connect(address)
    return socket


class FeedbackReader:
    def __init__(self, address: str) -> None:
        self.socket = connect(zmq.asyncio.Context(), zmq.PULL, address)
        self.replicas = handle_of("Replica")
        self.count = Counter("headwatch_sidecar_feedback", "Messages from the sidecar", ["outcome"])
        for outcome in get_args(Outcome):
            self.count.labels(outcome)
        self.tasks = asyncio.create_task(self._run()), asyncio.create_task(die_if_stalled())

    async def metrics(self) -> list[Metric]:
        return metrics.collect()

    async def _run(self) -> None:
        replicas = for_large_messages(self.replicas)
        while True:
            batch = await self._receive()
            answers, _ = await ask_all(replicas, TIMEOUT_SECONDS, "take_feedback", batch)
            outcomes = {i: outcome for answer in answers for i, outcome in answer.items()}
            tally = Tally(outcomes.get(i, "unknown_request") for i in range(len(batch)))
            for outcome, count in tally.items():
                self.count.labels(outcome).inc(count)

    async def _receive(self) -> list[Feedback]:
        batch: list[Feedback] = []
        size = 0
        while not batch or (len(batch) < BATCH and size < MAX_MESSAGE_BYTES and await self._more()):
            message = await self.socket.recv()
            size += len(message)
            try:
                batch.append(Feedback.model_validate_json(message[:MAX_MESSAGE_BYTES]))
            except ValidationError:
                self.count.labels("malformed").inc()
            await asyncio.sleep(0)  # a socket that always has more would keep the loop
        return batch

    async def _more(self) -> bool:
        return bool(await self.socket.poll(0))
