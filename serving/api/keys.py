"""Who may call what. The API key opens the model; the operator key opens the scores too."""

from dataclasses import dataclass

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import Scope

from pipelines.bearer import bearer_token, matches_any_key
from serving.refusal import Refusal


@dataclass
class Keys:
    api: tuple[SecretStr, ...]
    operator: tuple[SecretStr, ...]

    def require_caller(self, scope: Scope) -> None:
        if self.api and not matches_any_key(_sent_key(scope), self.api + self.operator):
            raise Refusal(401, "The key is missing or wrong: send it as the bearer token.")

    def require_operator(self, scope: Scope, what: str) -> None:
        """Scores need the operator key, as they would tell an attacker how close an attack came."""
        if not self._is_operator(scope):
            hint = "as the bearer token" if self.operator else "(--operator-key), and none is set"
            raise Refusal(403 if self.api else 401, f"{what} needs the operator key {hint}.")

    def require_scanner(self, scope: Scope, path: str, annotate: bool) -> None:
        """A scanner would let an attacker try variants."""
        if not (annotate or self._is_operator(scope)):
            raise Refusal(403, f"{path} needs the operator key, or `annotate: true` in the policy.")

    def _is_operator(self, scope: Scope) -> bool:
        return not (self.api or self.operator) or matches_any_key(_sent_key(scope), self.operator)


def _sent_key(scope: Scope) -> str:
    """Anthropic's clients send their key as `x-api-key`, and not as a bearer token."""
    headers = Headers(scope=scope)
    return bearer_token(headers.get("authorization", "")) or headers.get("x-api-key", "")
