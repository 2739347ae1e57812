"""The policy and the thresholds in force, as `/monitor/policy` gives them."""

import shlex
from typing import Any

from analyzers.catalog import installed_signals
from pipelines.formats.profile import Profile
from pipelines.policy.rules import Policy
from serving.settings.live_policy import LivePolicy


def describe_policy(live: LivePolicy, store: str | None) -> dict[str, Any]:
    policy, profile = live.current, live.current.profile
    command = ["headwatch", "calibrate", "--store", str(store), "--out", str(live.folder)]
    return {
        "hash": policy.hash,
        "file": live.path and str(live.path),
        "profile": profile and profile.hash,
        "profile_folder": str(live.folder),
        "rejected": live.rejected,
        "clients": {name: _describe(each) for name, each in policy.policies.items()},
        "signals": signals_of(profile),
        "store": store,
        "calibrate": shlex.join(command) if store and profile else None,
    }


def signals_of(profile: Profile | None) -> list[str]:
    """Those that can have a value on this server."""
    free = (name for name, signal in installed_signals().items() if not signal.needs_profile)
    return [*(profile.signals if profile else ()), *free]


def _describe(policy: Policy) -> dict[str, Any]:
    rules = [
        rule.model_dump() | {"threshold": rule.threshold, "text": str(rule)}
        for rule in policy.rules
    ]
    return policy.model_dump(include={"mode", "on_unchecked"}) | {
        "hash": policy.hash,
        "rules": rules,
    }
