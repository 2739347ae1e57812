import asyncio
import pickle
import time
from dataclasses import replace

import orjson
import pytest
from prometheus_client import REGISTRY

from pipelines.actors import metrics
from pipelines.actors.policy_actor import PolicyActor
from pipelines.formats.profile import HELD_OUT, Profile
from pipelines.messages import Ended, Measured
from pipelines.policy.query import Query
from pipelines.policy.rules import Policy
from pipelines.store.address import StoreSettings
from tests.pipelines.planted import HEADS, SIGNAL, profile
from tests.pipelines.rig import make_finding, new_report

RULE = {"name": "rate", "signal": SIGNAL, "false_positive_rate": 0.01, "action": "block"}
AT_START = Policy(rules=[RULE])


@pytest.fixture(autouse=True)
def _alone(monkeypatch):
    monkeypatch.setattr(metrics, "serve_metrics", lambda *_: None)
    monkeypatch.setattr(REGISTRY, "register", lambda _: None)


def prepared(profile):
    policy = pickle.loads(pickle.dumps(AT_START))
    policy.prepare(HEADS.layers, HEADS.heads, profile)
    return policy


def judged(updates):
    """The verdicts, and the reports that are listed afterwards."""

    async def judge():
        actor = PolicyActor({"default": AT_START}, 2**20, None, metrics.Endpoint("", 0))
        verdicts = await actor.judge(updates)
        return verdicts, [orjson.loads(each.json) for each in await actor.recent(Query())]

    return asyncio.run(judge())


def scored(name, policy, value, **subject):
    about = replace(new_report(sequence=name).subject, **subject)
    return Measured(about, policy, make_finding(1, {SIGNAL: value}))


def ended(update):
    return Ended(update.subject, update.policy, None, 1, wants_report=True)


def test_a_rate_is_judged_by_the_threshold_that_its_own_replica_found():
    """Under `serving.app:build` the actor starts with a policy that has met no profile."""
    first, name = profile(), f"{SIGNAL}/{HELD_OUT}"
    second = Profile(first.manifest, first.arrays | {name: first.arrays[name] + 0.5})
    old, new = prepared(first), prepared(second)
    assert old.hash == new.hash
    cases = [(old, 0.196), (old, 0.198), (new, 0.198), (new, 0.698)]
    verdicts, _ = judged([scored(str(i), *case) for i, case in enumerate(cases)])
    assert [verdict.action for verdict in verdicts] == ["allow", "block"] * 2


def test_a_report_that_cannot_be_written_costs_no_other_its_verdict():
    bad, good = (scored(name, prepared(profile()), 0.1, id=name) for name in ("\ud800", "good"))
    bad.subject = replace(bad.subject, sequence="bad")
    verdicts, listed = judged([bad, good, ended(bad), ended(good)])
    assert [(each.status, each.reason) for each in verdicts[2:]] == [
        ("unchecked", "internal_error"),
        ("checked", None),
    ]
    assert [report["id"] for report in listed] == ["good"]


@pytest.mark.parametrize("reads", [True, False])
def test_a_score_of_rows_that_the_profile_cannot_read_counts_for_nothing(reads):
    update = scored("s", prepared(profile()) if reads else Policy(), 0.9, unread="unreadable")
    report = orjson.loads(judged([update, ended(update)])[0][-1].report)
    assert (report["action"], report["windows"][0]["signals"][SIGNAL]) == ("allow", None)
    expected = ("unchecked", "unreadable") if reads else ("checked", None)
    assert (report["status"], report["reason"]) == expected


def test_a_report_that_memory_has_no_room_for_is_in_the_store_once_it_is_asked_for(tmp_path):
    async def run():
        store = StoreSettings(f"sqlite:///{tmp_path}/r.sqlite")
        actor = PolicyActor({}, 1, store, metrics.Endpoint("", 0))
        await actor.store.flush(60)
        subject = replace(new_report().subject, created=time.time())
        await actor.judge([Ended(subject, Policy(), "timeout", 0)])
        return await actor.recent(Query()), await actor.read_store("recent", Query())

    assert [*map(len, asyncio.run(run()))] == [0, 1]
