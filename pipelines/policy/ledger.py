"""What each client is using on all replicas together. The policy actor keeps it."""

import time
from dataclasses import dataclass
from typing import NamedTuple

SILENCE_SECONDS = 10  # after which a replica's sequences no longer count


@dataclass
class Bucket:
    """The tokens that a client has used. They drain at its rate."""

    per_minute: float
    level: float = 0
    at: float = 0

    def add(self, tokens: float = 0) -> float:
        """Returns the new level."""
        now = time.monotonic()
        self.level = max(0, self.level - (now - self.at) * self.per_minute / 60) + tokens
        self.at = now
        return self.level


class Usage(NamedTuple):
    """One client's, on one replica."""

    sequences: int
    tokens: int  # since the replica last told of them
    tokens_per_minute: int


class Ledger:
    def __init__(self) -> None:
        self.sequences: dict[str, dict[str, tuple[int, float]]] = {}  # by client and replica
        self.buckets: dict[str, Bucket] = {}

    def share(self, replica: str, usage: dict[str, Usage]) -> dict[str, tuple[int, float]]:
        """For each of these clients: its sequences on other replicas, and its bucket's level."""
        now, answer = time.monotonic(), {}
        for client, (sequences, tokens, per_minute) in usage.items():
            others = {
                name: (count, at)
                for name, (count, at) in self.sequences.get(client, {}).items()
                if name != replica and now - at < SILENCE_SECONDS
            }
            self.sequences[client] = others | ({replica: (sequences, now)} if sequences else {})
            bucket = self.buckets.setdefault(client, Bucket(per_minute))
            bucket.per_minute = per_minute
            answer[client] = sum(count for count, _ in others.values()), bucket.add(tokens)
        return answer
