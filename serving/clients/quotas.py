"""Clients' limits on sequences and tokens. Replicas add up their use in the policy actor."""

import asyncio
import math
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from pipelines.policy.clients import Client
from pipelines.policy.ledger import SILENCE_SECONDS, Bucket, Usage
from serving.refusal import Refusal
from serving.relay.policy_client import PolicyClient

SHARE_SECONDS = 1  # to wait for the policy actor, before a replica goes by its own counts
SPACING_SECONDS = 0.02  # between two calls, so that no client can keep the policy actor busy


@dataclass(eq=False)
class Account:
    """One client's use of this replica."""

    on_change: Callable[[], None] = lambda: None
    sequences: int = 0
    elsewhere: int = 0  # sequences on other replicas
    bucket: Bucket = field(default_factory=lambda: Bucket(0))
    unshared: int = 0  # tokens

    def spend(self, tokens: int) -> None:
        if self.bucket.per_minute:
            self.bucket.add(tokens)
            self.unshared += tokens
            self.on_change()

    def release(self, sequences: int) -> None:
        self.sequences -= sequences
        self.on_change()

    def check(self, client: Client, sequences: int) -> None:
        """Refuses if the client may not have so many sequences now."""
        if (most := client.max_sequences) and sequences > most:
            raise OverQuota("client_sequences", f"its limit of {most:,} sequences at once", 1)
        if (rate := client.tokens_per_minute) and (over := self.bucket.add() - rate) >= 0:
            seconds = math.floor(60 * over / rate) + 1
            raise OverQuota("client_tokens", f"its limit of {rate:,} tokens a minute", seconds)


class OverQuota(Refusal):
    def __init__(self, reason: str, limit: str, seconds: int) -> None:
        super().__init__(429, f"This client is at {limit}. Try again in {seconds} s.")
        self.reason, self.retry_seconds = reason, seconds


class Quotas:
    """Those of the clients whose use one policy actor adds up."""

    def __init__(self, policy_actor: PolicyClient | None) -> None:
        """Without a policy actor, this is the only replica."""
        self.policy_actor, self.replica = policy_actor, uuid.uuid4().hex
        self.accounts: dict[str, Account] = {}
        self.changed: set[str] = set()
        self.wake, self.shared = asyncio.Event(), asyncio.Event()  # the latter by the next call
        self.task = policy_actor and asyncio.create_task(self._run(policy_actor))

    def check(self, client: Client | None) -> None:
        """Refuses a client that this replica knows to be at a limit."""
        if client and (account := self.accounts.get(client.name)):
            account.bucket.per_minute = client.tokens_per_minute or 0
            account.check(client, account.sequences + 1)

    async def admit(self, client: Client | None, count: int) -> Account:
        """Reserves `count` sequences, or refuses. Call the account's `release` when they end."""
        if not (client and (client.max_sequences or client.tokens_per_minute)):
            return Account(sequences=count)
        if client.max_sequences and count > client.max_sequences:
            limit = f"{client.max_sequences:,} sequences, which is n times its prompts"
            raise Refusal(400, f"A request of this client may ask for {limit}.", "n")
        name = client.name
        account = self.accounts.setdefault(name, Account(lambda: self._note_change(name)))
        account.bucket.per_minute = client.tokens_per_minute or 0
        account.check(client, account.sequences + count)
        account.sequences += count  # before it is shared, so that two replicas cannot both have it
        try:
            if self.policy_actor and self.policy_actor.answering:
                account.on_change()
                await self.shared.wait()
                account.check(client, account.sequences + account.elsewhere)
        except BaseException:
            account.release(count)
            raise
        return account

    def _note_change(self, client: str) -> None:
        self.changed.add(client)
        self.wake.set()

    async def _run(self, policy_actor: PolicyClient) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wake.wait(), SILENCE_SECONDS / 4)
            self.wake.clear()
            running = {name for name, account in self.accounts.items() if account.sequences}
            names, shared = self.changed | running, self.shared
            self.changed, self.shared = set(), asyncio.Event()
            if names:
                await self._share(policy_actor, {name: self.accounts[name] for name in names})
            shared.set()
            await asyncio.sleep(SPACING_SECONDS)

    async def _share(self, policy_actor: PolicyClient, accounts: dict[str, Account]) -> None:
        usage = {}
        for name, account in accounts.items():
            usage[name] = Usage(account.sequences, account.unshared, int(account.bucket.per_minute))
            account.unshared = 0
        try:
            totals = await policy_actor.call("share", self.replica, usage, seconds=SHARE_SECONDS)
        except Exception:  # whatever it is, the requests that wait must go on
            totals = dict.fromkeys(accounts, (0, 0))
        for name, account in accounts.items():
            account.elsewhere, level = totals[name]
            # A new policy actor knows less than this replica does.
            account.bucket.level = max(account.bucket.add(), level + account.unshared)
