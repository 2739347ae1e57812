"""What a request that runs the model goes through first, whether it generates or scans."""

import zlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Tracer
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from serving.api.exchange import Exchange
from serving.api.limits import Limits
from serving.clients.keys import CALLER, Caller
from serving.clients.quotas import Quotas
from serving.prompts.redaction import Memory, Redaction, new_memory
from serving.prompts.untrusted import Trust
from serving.relay.relay import Relay
from serving.settings.live_policy import LivePolicy


@dataclass(eq=False, repr=False)
class Admission:
    policy: LivePolicy
    relay: Relay
    limits: Limits
    quotas: list[Quotas]
    tracer: Tracer
    model: str
    cuts: Memory = field(default_factory=new_memory)

    def quotas_of(self, caller: Caller) -> Quotas:
        """Every replica must choose the same policy actor for a client."""
        return self.quotas[zlib.crc32(caller.name.encode()) % len(self.quotas)]

    @asynccontextmanager
    async def admit(
        self, scope: Scope, sequences: int, scans: bool = False
    ) -> AsyncIterator[Exchange]:
        """Reserves room for so many sequences at once, until the last of them has its verdict.

        A client gets its own room back sooner, with its answer, so that it can send the next.
        """
        caller, policy = CALLER.get(), CALLER.get().policy
        account = await self.quotas_of(caller).admit(caller.client, sequences)
        try:
            if policy.enforces and not await self.relay.wait_for_room(policy.timeout_seconds):
                raise self.limits.overloaded("analyzers", "The analyzers are behind.")
            self.limits.admit(sequences)
        except BaseException:
            account.release(sequences)
            raise
        parts = scope, self.tracer, self.model, caller
        exchange = Exchange(*parts, account, scans)
        try:
            yield exchange
        except ClientDisconnect:
            raise
        except Exception:
            exchange.http_status = 500
            raise
        finally:
            exchange.close().add_done_callback(lambda _: self.limits.release(sequences))
            if exchange.background:
                exchange.background.add_done_callback(lambda _: account.release(sequences))
                exchange.background = None  # whose context holds the exchange
            else:
                account.release(sequences)

    def redaction(
        self, exchange: Exchange, trust: Trust, request: Mapping[str, Any], messages: Sequence[Any]
    ) -> Redaction:
        """With the cuts that are remembered of this conversation, if the exchange makes any."""
        judges = exchange.judges, exchange.path
        return Redaction(trust, self.cuts if exchange.redacts else None, judges, request, messages)
