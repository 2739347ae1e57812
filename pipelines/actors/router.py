"""Routers that keep a sequence with its analyzer, and a caller's session with its replica."""

import random
from hashlib import sha256
from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter
from ray.serve.request_router import RequestRouter

SESSION_ATTEMPTS = 4  # Serve waits 0.1 s for a replica to answer, and twice as long each next time


class NamedAnalyzerRouter(ConsistentHashRouter):
    """Reads Serve's session id as the id of the analyzer that must get the call.

    A hash ring would move running sequences whenever the pool changes. The base class is here
    for its routing loop, which never hands one call the replica that was chosen for another.
    """

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        name = None
        if pending_request:
            name = pending_request.metadata.session_id
            pending_request.routing_context.should_backoff = True
        named = [replica for replica in candidate_replicas if replica.replica_id.unique_id == name]
        return [named or candidate_replicas]  # any other analyzer refuses the call at once


class SessionRouter(RequestRouter):
    """Sends equal `X-Session-Id` headers to one replica, on which every proxy agrees.

    Serve's `ConsistentHashRouter` would ignore the load for requests without the header, and
    would give up on a replica that is busy for 0.1 s.
    """

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        """Serve tries each list in turn, and takes the replica in it with the fewest requests."""
        session = None
        if pending_request:
            session = pending_request.metadata.session_id
            pending_request.routing_context.should_backoff = True
        any_two = random.sample(candidate_replicas, min(2, len(candidate_replicas)))
        if not session:
            return [any_two]

        def score(replica: Any) -> bytes:
            return sha256(f"{replica.replica_id.unique_id} {session}".encode()).digest()

        return [[max(candidate_replicas, key=score)]] * SESSION_ATTEMPTS + [any_two]
