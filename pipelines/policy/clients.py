"""A policy file's clients: callers with a key, a policy and limits of their own."""

import re
from collections import Counter
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from pipelines.errors import UserError
from pipelines.formats.profile import Profile
from pipelines.policy.report import DEFAULT_CLIENT
from pipelines.policy.rules import Count, OneSpelling, Policy, fold

MAX_CLIENTS, MAX_ALL_RULES = 2048, 65_536


def check_name(name: str) -> str:
    if not (0 < len(name) <= 200 and name.isprintable() and name == name.strip()):
        raise ValueError("a name has 1 to 200 printable characters, and no space at either end")
    if name.lower() == DEFAULT_CLIENT:
        raise ValueError(f"the name {DEFAULT_CLIENT!r} is that of --api-key; choose another")
    return name


def _digests(value: Any) -> Any:
    """A mistake may be the key itself, and so is never shown."""
    digests = [*map(fold, value)] if isinstance(value, list | tuple) else fold(str(value)).split()
    valid = all(re.fullmatch("[0-9a-f]{64}", str(each)) for each in digests)
    if not (valid and (digests or isinstance(value, list | tuple))):  # `[]` revokes every key
        raise ValueError("must be the key's hash of 64 digits, as `headwatch new-key` prints it")
    return sorted({*digests})


class Client(Policy, frozen=True):
    name: Annotated[str, OneSpelling, AfterValidator(check_name)]
    key_sha256: Annotated[tuple[str, ...], BeforeValidator(_digests)]
    max_sequences: Count | None = Field(default=None, ge=1)
    tokens_per_minute: Count | None = Field(default=None, ge=1)


class PolicyFile(Policy, frozen=True):
    # Unless None, every caller needs a key. `anyone` says the same as leaving it out.
    clients: Annotated[
        tuple[Client, ...] | None, BeforeValidator(lambda it: None if fold(it) == "anyone" else it)
    ] = None
    _profile: Profile | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, data: Any) -> Any:
        """Runs before any default is resolved, as one can depend on a client's own mode."""
        if not (isinstance(data, dict) and "clients" in data):
            return data
        if data["clients"] is None:  # the last one was removed, which must let nobody in
            return data | {"clients": []}
        if not isinstance(data["clients"], list):
            return data
        shared = {key: data[key] for key in data.keys() & Policy.model_fields}
        clients = [
            shared | {key: value for key, value in each.items() if value is not None}
            if isinstance(each, dict)
            else each
            for each in data["clients"]
        ]
        lists = (each.get("rules") for each in clients if isinstance(each, dict))
        rules = sum(len(each) for each in lists if isinstance(each, list))
        if len(clients) > MAX_CLIENTS or rules > MAX_ALL_RULES:
            raise ValueError(
                f"the limit is {MAX_CLIENTS} clients, with {MAX_ALL_RULES} rules in all"
            )
        return data | {"clients": clients}

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        for name, count in Counter(each.name for each in self.clients or ()).items():
            if count > 1:
                raise ValueError(f"two clients are named {name!r}; rename one")
        for client in self.clients or ():
            if others := {self.by_key[key].name for key in client.key_sha256} - {client.name}:
                raise ValueError(f"clients {client.name!r} and {min(others)!r} have the same key")
        return self

    @cached_property
    def by_key(self) -> dict[str, Client]:
        return {key: client for client in self.clients or () for key in client.key_sha256}

    @cached_property
    def policies(self) -> dict[str, Policy]:
        """Each client's policy alone, as reports and recordings have it: without keys or limits."""
        named = {DEFAULT_CLIENT: self} | {each.name: each for each in self.clients or ()}
        return {
            name: Policy.model_construct(**{key: getattr(each, key) for key in Policy.model_fields})
            for name, each in named.items()
        }

    @property
    def profile(self) -> Profile | None:
        """The one that it was prepared with."""
        return self._profile

    def of(self, client: str) -> Policy:
        """A client that the file does not have gets the top level's."""
        return self.policies.get(client) or self.policies[DEFAULT_CLIENT]

    def prepare(
        self, layers: tuple[int, ...], heads: tuple[int, ...], profile: Profile | None
    ) -> None:
        super().prepare(layers, heads, profile)
        self._profile = profile  # type: ignore[misc]  # private, and so not frozen
        for client in self.clients or ():
            try:
                client.prepare(layers, heads, profile)
            except UserError as error:
                raise UserError(f"client {client.name!r}: {error}") from None
