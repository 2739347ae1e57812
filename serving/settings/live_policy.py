"""The policy in force at a replica, which follows edits of its file."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from pipelines.actors.cluster import load_value, store_value
from pipelines.errors import UserError
from pipelines.formats.profile import Profile
from pipelines.log import logger
from pipelines.policy.clients import PolicyFile
from pipelines.policy.file import parse_policy, read_policy

POLL_SECONDS = 1


@dataclass
class LivePolicy:
    """It polls: Kubernetes updates a mounted file by moving links, which file watchers miss."""

    current: PolicyFile  # given as the policy that the application started with
    path: Path | None
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    profile: Profile | None
    edit_key: str  # in Ray's store: the last valid edit, in case the file is invalid at a start
    keyless: bool = False  # the settings have no key, so only `clients` keeps callers out

    def __post_init__(self) -> None:
        if last_edit := load_value(self.edit_key):
            self.current = PolicyFile.model_validate(json.loads(last_edit))
        self.current.prepare(self.layers, self.heads, self.profile)
        if self.path:
            self._apply(self.path, reading := _read(self.path))
            self.task = asyncio.create_task(self._follow(self.path, reading))

    def _apply(self, path: Path, reading: bytes | str) -> None:
        try:
            if isinstance(reading, str):
                raise UserError(reading)
            policy = parse_policy(reading, path)
            policy.prepare(self.layers, self.heads, self.profile)
            if self.current.rules and "rules" not in policy.model_fields_set:
                raise UserError(
                    f"policy {path} looks cut off; to drop every rule, write `rules: []`"
                )
            opens = self.current.clients is not None and "clients" not in policy.model_fields_set
            if opens and self.keyless:
                raise UserError(
                    f"policy {path} looks cut off; to let all in, write `clients: anyone`"
                )
        except UserError as error:
            return logger.warning("Policy %s stays in force: %s", self.current.hash, error)
        if policy.hash != self.current.hash:
            self.current = policy
            store_value(self.edit_key, policy.model_dump_json(exclude_none=True))
            facts = policy.hash, policy.mode, len(policy.rules)
            logger.warning("Policy %s is in force, in %s mode; its rules: %d", *facts)

    async def _follow(self, path: Path, applied: bytes | str) -> None:
        previous = applied
        while True:
            await asyncio.sleep(POLL_SECONDS)
            reading = await asyncio.to_thread(_read, path)
            # Two polls must agree, as a half-written file can be a valid policy with fewer rules.
            if reading == previous and reading != applied:
                await asyncio.to_thread(self._apply, path, applied := reading)
            previous = reading


def _read(path: Path) -> bytes | str:
    """The file's bytes, or why they cannot be read."""
    try:
        return read_policy(path)
    except UserError as error:
        return str(error)
