"""Routes a call to the analyzer that it names, so that a sequence sticks to its history."""

from typing import Any

from ray.serve.experimental.consistent_hash_router import ConsistentHashRouter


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
