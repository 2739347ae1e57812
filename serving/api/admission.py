"""What a request that runs the model goes through first, whether it generates or scans."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Tracer
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from pipelines.policy.rules import Policy
from serving.api.exchange import Exchange
from serving.api.limits import Limits
from serving.prompts.redaction import Memory, Redaction, new_memory
from serving.prompts.untrusted import Trust
from serving.relay.relay import Relay
from serving.settings.live_policy import LivePolicy


@dataclass(eq=False, repr=False)
class Admission:
    policy: LivePolicy
    relay: Relay
    limits: Limits
    tracer: Tracer
    model: str
    cuts: Memory = field(default_factory=new_memory)

    @asynccontextmanager
    async def admit(
        self, scope: Scope, policy: Policy, sequences: int, scans: bool = False
    ) -> AsyncIterator[Exchange]:
        """Reserves room for so many sequences at once, until the last of them has its verdict."""
        if policy.enforces and not await self.relay.wait_for_room(policy.timeout_seconds):
            raise self.limits.overloaded("analyzers", "The analyzers are behind.")
        self.limits.admit(sequences)
        exchange = Exchange(scope, self.tracer, self.model, policy, self.policy.profile, scans)
        try:
            yield exchange
        except ClientDisconnect:
            raise
        except Exception:
            exchange.http_status = 500
            raise
        finally:
            exchange.close().add_done_callback(lambda _: self.limits.release(sequences))

    def redaction(
        self, exchange: Exchange, trust: Trust, request: Mapping[str, Any], messages: Sequence[Any]
    ) -> Redaction:
        """With the cuts that are remembered of this conversation, if the exchange makes any."""
        judges = exchange.policy.hash, exchange.profile and exchange.profile.hash, exchange.path
        return Redaction(trust, self.cuts if exchange.redacts else None, judges, request, messages)
