"""The policy in force at a replica, which follows edits of its file."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from pipelines.actors.cluster import load_value, store_value
from pipelines.errors import UserError
from pipelines.formats.profile import Profile
from pipelines.log import logger
from pipelines.policy.file import load_policy
from pipelines.policy.rules import Policy

POLL_SECONDS = 1


class LastEdit:
    """The last valid edit, for a replica that starts while the file is invalid.

    It is kept in Ray's own store, which outlives every actor of the application.
    """

    def __init__(self, application_id: str) -> None:
        self.key = f"policy/{application_id}"

    def get(self) -> Policy | None:
        text = load_value(self.key)
        return Policy.model_validate_json(text) if text else None

    def put(self, policy: Policy) -> None:
        store_value(self.key, policy.model_dump_json())


@dataclass
class LivePolicy:
    """It polls: Kubernetes updates a mounted file by moving links, which file watchers miss."""

    current: Policy  # given as the policy that the application started with
    path: Path | None
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    profile: Profile | None
    last_edit: LastEdit

    def __post_init__(self) -> None:
        self.current = self.last_edit.get() or self.current
        self.current.prepare(self.layers, self.heads, self.profile)
        if self.path:
            self._apply(reading := self._read(self.path))
            self.task = asyncio.create_task(self._follow(self.path, reading))

    def _read(self, path: Path) -> Policy | str:
        """The file's policy, or what is wrong with it."""
        try:
            policy = load_policy(path)
            policy.prepare(self.layers, self.heads, self.profile)
        except UserError as error:
            return str(error)
        if self.current.rules and "rules" not in policy.model_fields_set:
            return f"policy {path} looks cut off; to drop every rule, write `rules: []`"
        return policy

    def _apply(self, reading: Policy | str) -> None:
        if isinstance(reading, str):
            logger.warning("Policy %s stays in force: %s", self.current.hash, reading)
        elif reading.hash != self.current.hash:
            self.current = reading
            self.last_edit.put(reading)
            facts = reading.hash, reading.mode, len(reading.rules)
            logger.warning("Policy %s is in force, in %s mode; its rules: %d", *facts)

    async def _follow(self, path: Path, applied: Policy | str) -> None:
        previous = applied
        while True:
            await asyncio.sleep(POLL_SECONDS)
            reading = await asyncio.to_thread(self._read, path)
            # Two polls must agree, as a half-written file can be a valid policy with fewer rules.
            if reading == previous and reading != applied:
                await asyncio.to_thread(self._apply, applied := reading)
            previous = reading
