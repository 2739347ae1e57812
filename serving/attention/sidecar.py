"""A replica's side of the sidecar: fingerprints go out, and feedback changes running sequences."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import orjson
import zmq
from prometheus_client import Counter

from pipelines.formats.entries import Entry
from pipelines.policy.report import Subject
from serving.attention.feedback import Feedback, Outcome, connect
from serving.attention.options import MAX_BIASES, AttentionSupport
from serving.refusal import Refusal
from serving.relay.sequence import Sequence

OPTION_FIELDS = {"stride", "max_entries", "fingerprint_max_steps", "fingerprint_mode"}


class Fingerprints:
    def __init__(self, address: str) -> None:
        self.socket = connect(zmq.Context(), zmq.PUSH, address)
        count = Counter("headwatch_sidecar_fingerprints", "Messages to the sidecar", ["outcome"])
        self.queued, self.dropped = count.labels("queued"), count.labels("dropped")

    def send(self, subject: Subject, entry: Entry) -> None:
        if entry.fingerprint is None:
            return
        message = {"request_id": subject.id, "choice": subject.choice, "step": entry.step}
        try:
            self.socket.send(orjson.dumps(message | entry.fingerprint), zmq.DONTWAIT)
            self.queued.inc()
        except zmq.Again:
            self.dropped.inc()


async def take_feedback(
    batch: list[Feedback], sequences: Iterable[Sequence], support: AttentionSupport
) -> dict[int, Outcome]:
    """Applies the messages whose request runs in this replica. Returns their outcomes, by index."""
    running = defaultdict(list)
    for sequence in sequences:
        if (sequence.attention or sequence.biases) and not sequence.finished:
            running[sequence.subject.id].append(sequence)
    return {
        index: await _apply(feedback, sequence, support)
        for index, feedback in enumerate(batch)
        for sequence in running[feedback.request_id]
    }


async def _apply(feedback: Feedback, sequence: Sequence, support: AttentionSupport) -> Outcome:
    """Applies as much of the message as it can. If any part cannot be, the outcome is `ignored`."""
    if feedback.seq is not None:
        if feedback.seq <= sequence.feedback_seq:
            return "stale"
        sequence.feedback_seq = feedback.seq
    asked = {support.layer(number) for number in feedback.layers or ()}
    complete = asked <= set(support.layers)
    if log := sequence.attention:
        log.options = replace(
            log.options,
            layers=tuple(n for n in support.layers if n in asked) or log.options.layers,
            **feedback.model_dump(include=OPTION_FIELDS, exclude_none=True),
        )
    biases = []
    for layer, values in (feedback.biases or {}).items():
        try:
            biases += support.biases({layer: values}, sequence.policy)
        except Refusal:
            complete = False
    # Only changed biases are added, as a sidecar may repeat its whole set in each message. `latest`
    # keeps one for each layer and position, as a layer can also be given by a negative number.
    current = {bias[:2]: bias.value for bias in sequence.biases} if biases else {}
    latest = {bias[:2]: bias for bias in biases}
    if new := [bias for place, bias in latest.items() if current.get(place) != bias.value]:
        complete &= len(sequence.biases) + len(new) <= MAX_BIASES and await sequence.steer(new)
    return "applied" if complete else "ignored"
