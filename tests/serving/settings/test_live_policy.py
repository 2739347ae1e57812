"""Which policy a server starts with, what it says of it, and which edits it takes."""

import asyncio
from unittest.mock import Mock, patch

import numpy as np
import pytest

from pipelines.formats.profile import HELD_OUT, shipped_profile
from pipelines.policy.clients import PolicyFile
from pipelines.policy.file import load_policy
from pipelines.policy.rules import default_policy
from serving.settings import live_policy
from serving.settings.live_policy import LivePolicy
from serving.settings.model import Settings
from serving.settings.profiles import explain_rules
from tests.support.models import SMOL

WHOLE = """# Ours.
version: 1
mode: enforce
rules:
  - {name: loop, signal: repetition.score, above: 0.9, action: block}
"""


def in_force_after(edit, path, whole=WHOLE):
    async def start():
        with patch.multiple(live_policy, load_value={}.get, store_value=Mock()):
            return LivePolicy(
                first, path, (0,), (0,), None, path.parent, "key", keyless=True
            ).current

    path.write_text(whole)
    first = load_policy(path)
    path.write_text(edit)
    return asyncio.run(start())


def test_a_file_that_is_cut_off_anywhere_changes_nothing(tmp_path):
    for length in range(len(WHOLE)):
        policy = in_force_after(WHOLE[:length], tmp_path / "policy.yaml")
        assert (policy.mode, len(policy.rules)) == ("enforce", 1), WHOLE[:length]
    assert in_force_after("rules: []", tmp_path / "policy.yaml") == PolicyFile(rules=[])


def test_a_file_that_is_cut_off_before_its_clients_opens_no_server(tmp_path):
    path, whole = tmp_path / "policy.yaml", f"{WHOLE}clients: []"
    assert in_force_after(WHOLE, path, whole).clients == ()
    assert in_force_after(f"{WHOLE}clients: Anyone", path, whole).clients is None


def test_only_thresholds_that_fit_the_weights_and_the_rules_are_taken(tmp_path):
    shipped, signal = shipped_profile(SMOL), "injection.score"
    heads = shipped.manifest.layers, shipped.manifest.heads
    name = next(each for each in shipped.weights(signal) if "weight" in each)
    other = {name: shipped.arrays[f"{signal}/{name}"] + 1}
    edits = [({HELD_OUT: np.full(200, 0.25)}, None), ({HELD_OUT: np.zeros(50)}, "0.01")]
    edits += [({HELD_OUT: np.zeros(200), **other}, "other weights")]

    async def run():
        live = LivePolicy(default_policy(shipped), None, *heads, shipped, tmp_path, "key")
        running = live.current
        for arrays, cause in edits:
            before = live.current, live.rejected
            shipped.updated(signal, arrays).save(tmp_path)
            async with asyncio.timeout(60):
                while live.current is before[0] and live.rejected == before[1]:
                    (tmp_path / "a busy log").write_text("")
                    await asyncio.sleep(0.005)
            assert live.current.rules[0].threshold == 0.25
            assert cause in live.rejected["profile"] if cause else not live.rejected["profile"]
        assert running.rules[0].threshold == shipped.threshold(signal, 0.01)

    with patch.multiple(live_policy, load_value={}.get, POLL_SECONDS=0.02):
        asyncio.run(run())


def test_the_default_only_flags():
    policy = default_policy(shipped_profile(SMOL))
    rules = [(rule.signal, rule.false_positive_rate, rule.action) for rule in policy.rules]
    assert rules == [("injection.score", 0.01, "flag"), ("repetition.score", None, "flag")]
    assert (policy.mode, default_policy(None).rules) == ("monitor", policy.rules[1:])


@pytest.mark.parametrize(
    ("given", "profiled", "said"),
    [
        ({"policy": "p.yaml"}, True, "not looked for: no rule reads injection.score"),
        (
            {"model": "my model", "layers": "3,7"},
            False,
            "--model 'my model' --out profile --layers=3,7",
        ),
    ],
)
def test_a_server_says_when_injections_are_not_looked_for(given, profiled, said):
    profile = shipped_profile(SMOL) if profiled else None
    assert said in explain_rules(Settings(**given), PolicyFile(), profile)
