"""Checks a caller's API key in constant time, so that timing reveals nothing of the valid keys."""

from collections.abc import Iterable
from hashlib import sha256
from hmac import compare_digest

from pydantic import SecretStr


def bearer_token(authorization: str) -> str:
    """The token in an Authorization header, or "" if the header's scheme is not Bearer."""
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def matches_any_key(offered: str, keys: Iterable[SecretStr]) -> bool:
    """Compares digests, which all have one length, so that not even a key's length shows."""
    digest = sha256(offered.encode()).digest()
    known = (sha256(key.get_secret_value().encode()).digest() for key in keys)
    return sum(compare_digest(digest, each) for each in known) > 0
