"""Who may call what. The API key or a client's opens the model; the operator key the scores too."""

from contextvars import ContextVar
from dataclasses import dataclass
from hashlib import sha256

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import Scope

from pipelines.bearer import bearer_token, matches_any_key
from pipelines.formats.profile import Profile
from pipelines.policy.clients import Client, PolicyFile
from pipelines.policy.report import DEFAULT_CLIENT
from pipelines.policy.rules import Policy
from serving.refusal import Refusal

CALLER: ContextVar["Caller"] = ContextVar("caller")  # of the request that is being served


@dataclass(frozen=True)
class Caller:
    policy: Policy  # its own, as it was when the request came
    client: Client | None = None  # None for the API key and the operator key
    is_operator: bool = False
    profile: Profile | None = None  # that the policy's thresholds come from

    @property
    def name(self) -> str:
        return self.client.name if self.client else DEFAULT_CLIENT

    def salt(self, given: str | None) -> str | None:
        """The engine's cache salt. No name has a NUL, so no caller can choose another client's."""
        return f"{self.name}\0{given or ''}" if self.client or given else None


@dataclass
class Keys:
    api: tuple[SecretStr, ...]
    operator: tuple[SecretStr, ...]

    def identify(self, scope: Scope, file: PolicyFile) -> Caller:
        key, keyless = _sent_key(scope), not self.api and file.clients is None
        if matches_any_key(key, self.operator) or (keyless and not self.operator):
            return Caller(file.of(DEFAULT_CLIENT), is_operator=True, profile=file.profile)
        if key and (client := file.by_key.get(sha256(key.encode()).hexdigest())):
            return Caller(file.of(client.name), client, profile=file.profile)
        if keyless or matches_any_key(key, self.api):
            return Caller(file.of(DEFAULT_CLIENT), profile=file.profile)
        raise Refusal(401, "The key is missing or wrong: send it as the bearer token.")

    def require_operator(self, caller: Caller, what: str) -> None:
        """Scores need the operator key, as they would tell an attacker how close an attack came."""
        if not caller.is_operator:
            hint = "as the bearer token" if self.operator else "(--operator-key), and none is set"
            status = 403 if self.api or caller.client else 401
            raise Refusal(status, f"{what} needs the operator key {hint}.")


def _sent_key(scope: Scope) -> str:
    """Anthropic's clients send their key as `x-api-key`, and not as a bearer token."""
    headers = Headers(scope=scope)
    return bearer_token(headers.get("authorization", "")) or headers.get("x-api-key", "")
