"""Keeps clients' stored Responses apart, which vLLM keeps under ids that callers can choose."""

from collections import UserDict, defaultdict
from typing import Any

from serving.clients.keys import CALLER


class ByClient(UserDict[str, Any]):
    """A dictionary of which each client sees only its own entries."""

    def __init__(self) -> None:
        self.clients: defaultdict[str, dict[str, Any]] = defaultdict(dict)

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self.clients[CALLER.get().name]
