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


@dataclass
class LivePolicy:
    """It polls: Kubernetes updates a mounted file by moving links, which file watchers miss."""

    current: Policy  # given as the policy that the application started with
    path: Path | None
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    profile: Profile | None
    edit_key: str  # in Ray's store: the last valid edit, in case the file is invalid at a start

    def __post_init__(self) -> None:
        if last_edit := load_value(self.edit_key):
            self.current = Policy.model_validate_json(last_edit)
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
            store_value(self.edit_key, reading.model_dump_json())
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
