"""The policy in force at a replica, which follows edits of its file and of its thresholds."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pipelines.actors.cluster import load_value, store_value
from pipelines.errors import UserError
from pipelines.formats.profile import MANIFEST, Profile, load_profile
from pipelines.log import logger
from pipelines.policy.clients import PolicyFile
from pipelines.policy.file import parse_policy, read_policy

POLL_SECONDS = 1


class Reading(NamedTuple):
    policy: bytes | str  # the file, or why it cannot be read
    profile: bytes | None  # the manifest, which has the hash and is written last


@dataclass
class LivePolicy:
    """It polls: Kubernetes updates a mounted file by moving links, which file watchers miss."""

    current: PolicyFile  # given as the policy that the application started with
    path: Path | None
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    profile: Profile | None  # the one that the analyzers have
    folder: Path  # where a profile with other thresholds may appear
    edit_key: str  # in Ray's store: the last valid edit, in case the file is invalid at a start
    keyless: bool = False  # the settings have no key, so only `clients` keeps callers out

    def __post_init__(self) -> None:
        self.rejected: dict[str, str | None] = {"policy": None, "profile": None}  # and why
        self.thresholds = self.profile  # the profile in force
        if last_edit := load_value(self.edit_key):
            self.current = PolicyFile.model_validate(json.loads(last_edit))
        self._apply(reading := self._read())
        self.current.prepare(self.layers, self.heads, self.thresholds)
        self.task = asyncio.create_task(self._follow(reading))

    async def _follow(self, applied: Reading) -> None:
        previous = applied
        while True:
            await asyncio.sleep(POLL_SECONDS)
            reading = await asyncio.to_thread(self._read)
            # Two polls must agree, as a half-written file can be a valid policy with fewer rules.
            if reading == previous and reading != applied:
                await asyncio.to_thread(self._apply, applied := reading)
            previous = reading

    def _read(self) -> Reading:
        try:
            policy: bytes | str = read_policy(self.path) if self.path else b""
        except UserError as error:
            policy = str(error)
        with suppress(OSError):
            return Reading(policy, (self.folder / MANIFEST).read_bytes())
        return Reading(policy, None)

    def _apply(self, reading: Reading) -> None:
        """A rule's rate must be one that the profile offers, so each may wait for the other."""
        rejected: dict[str, str | None] = {}
        steps = {"profile": self._take_profile, "policy": self._take_policy}
        for part in ("profile", "policy", "profile"):
            try:
                steps[part](reading)
                rejected[part] = None
            except UserError as error:
                rejected[part] = str(error)
        if rejected["policy"] not in (None, self.rejected["policy"]):
            logger.warning("Policy %s stays in force: %s", self.current.hash, rejected["policy"])
        if rejected["profile"] not in (None, self.rejected["profile"]):
            logger.warning("The thresholds stay as they are: %s", rejected["profile"])
        self.rejected = rejected

    def _take_policy(self, reading: Reading) -> None:
        if not (path := self.path):
            return
        if isinstance(reading.policy, str):
            raise UserError(reading.policy)
        policy = parse_policy(reading.policy, path)
        policy.prepare(self.layers, self.heads, self.thresholds)
        if self.current.rules and "rules" not in policy.model_fields_set:
            raise UserError(f"policy {path} looks cut off; to drop every rule, write `rules: []`")
        opens = self.current.clients is not None and "clients" not in policy.model_fields_set
        if opens and self.keyless:
            raise UserError(f"policy {path} looks cut off; to let all in, write `clients: anyone`")
        if policy.hash != self.current.hash:
            self.current = policy
            store_value(self.edit_key, policy.model_dump_json(exclude_none=True))
            facts = policy.hash, policy.mode, len(policy.rules)
            logger.warning("Policy %s is in force, in %s mode; its rules: %d", *facts)

    def _take_profile(self, reading: Reading) -> None:
        """Only its thresholds can change, since the analyzers keep the weights that they have."""
        profile = load_profile(self.folder) if reading.profile else self.profile
        if not profile or (self.thresholds and profile.hash == self.thresholds.hash):
            return
        if not self.profile or profile.detectors != self.profile.detectors:
            raise UserError(f"the profile in {self.folder} has other weights; they need a restart")
        # A copy, as running requests keep the thresholds that they began with.
        policy = PolicyFile.model_validate(self.current.model_dump(mode="json", exclude_none=True))
        policy.prepare(self.layers, self.heads, profile)
        self.current, self.thresholds = policy, profile
        logger.warning("The thresholds of profile %s are in force", profile.hash)
