"""Reads the sidecar's feedback, and passes it to every replica.

One actor reads for all. A PUSH socket deals its messages out among its peers, so if each replica
had a socket, it would get the messages for other replicas' requests, and in no order.
"""

import asyncio
from typing import Annotated, Any, Literal, get_args

import zmq
import zmq.asyncio
from prometheus_client import Counter, Metric
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from pipelines.actors import metrics
from pipelines.actors.calls import call_all, for_large_messages, handle_of
from pipelines.actors.watchdog import die_if_stalled
from serving.attention.options import Biases, Whole

MAX_BATCH_MESSAGES = 100
MAX_MESSAGE_BYTES = 4 * 2**20
TIMEOUT_SECONDS = 2
Outcome = Literal["applied", "ignored", "stale", "unknown_request", "malformed"]
Count = Annotated[Whole, Field(ge=0)]


def _either(flat: str | None, nested: str) -> Any:
    """A field that is read from `control.<nested>`, or else from `flat` at the top level."""
    path = AliasPath("control", nested)
    return Field(None, validation_alias=AliasChoices(path, flat) if flat else path)


class Feedback(BaseModel):
    """One message from the sidecar. Its zones, hubs and anchors have no effect and are not read."""

    request_id: str
    schema_version: Literal[1] | None = None
    seq: Whole | None = None  # rises with each message, so that a late one can be dropped
    layers: list[Whole] | None = _either("next_capture_layers", "next_capture_layer_ids")
    biases: Biases | None = _either("suggested_biases", "attention_biases")
    stride: Annotated[Whole, Field(ge=1)] | None = _either(None, "attention_stride")
    max_entries: Count | None = _either(None, "max_attention_steps")
    fingerprint_max_steps: Count | None = _either(None, "fingerprint_max_steps")
    fingerprint_mode: bool | None = _either(None, "fingerprint_mode")


def connect(context: zmq.Context, kind: int, address: str) -> Any:
    """Returns at once. ZeroMQ connects in the background, whenever the sidecar is there."""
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
            answers, _ = await call_all(replicas, TIMEOUT_SECONDS, "take_feedback", batch)
            outcomes = {i: outcome for answer in answers for i, outcome in answer.items()}
            for index in range(len(batch)):
                self.count.labels(outcomes.get(index, "unknown_request")).inc()

    async def _receive(self) -> list[Feedback]:
        """Waits for a valid message, and adds to the batch those that have arrived meanwhile."""
        batch: list[Feedback] = []
        size = 0
        while len(batch) < MAX_BATCH_MESSAGES:
            if batch and (size >= MAX_MESSAGE_BYTES or not await self.socket.poll(0)):
                break
            message = await self.socket.recv()
            size += len(message)
            try:
                batch.append(Feedback.model_validate_json(message[:MAX_MESSAGE_BYTES]))
            except ValidationError:
                self.count.labels("malformed").inc()
            await asyncio.sleep(0)  # a socket that always has more would block the event loop
        return batch
