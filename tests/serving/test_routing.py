"""Sessions behind Serve's Python proxy, and the settings that give them to a cluster's HAProxy."""

import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
import yaml

from pipelines.actors.router import SessionRouter
from serving import app
from serving.embedded.environment import BALANCE_VARIABLE, haproxy_balance
from tests.k8s.tools import K8S

SESSIONS = [f"chat-{number}" for number in range(300)]


def choices(names, session):
    """The lists of replicas that a proxy tries in turn."""
    replicas = [SimpleNamespace(replica_id=SimpleNamespace(unique_id=name)) for name in names]
    metadata = SimpleNamespace(session_id=session)
    request = SimpleNamespace(metadata=metadata, routing_context=SimpleNamespace())
    ranks = asyncio.run(SessionRouter.choose_replicas(None, replicas, request))
    assert request.routing_context.should_backoff
    return [{replica.replica_id.unique_id for replica in rank} for rank in ranks]


def homes(names):
    return ["".join(choices(names, session)[0]) for session in SESSIONS]


def test_sessions_spread_and_proxies_agree_in_whatever_order_they_know_the_replicas():
    assert homes("abc") == homes("cab")
    counts = Counter(homes("abc"))
    assert counts.keys() == set("abc")
    assert min(counts.values()) > 75


def test_only_the_sessions_of_a_replica_that_comes_or_goes_move():
    assert all(three in (two, "a") for two, three in zip(homes("bc"), homes("abc"), strict=True))


def test_a_session_asks_its_replica_again_before_it_goes_elsewhere():
    first, second, *_, last = choices("ab", "chat")
    assert first == second < last == {"a", "b"}


def test_without_a_session_serve_may_take_the_less_loaded_replica():
    assert choices("ab", "") == [{"a", "b"}]
    assert choices("a", "") == [{"a"}]


@pytest.mark.parametrize("haproxy", ["0", "1"])
def test_the_replicas_have_the_router_unless_haproxy_chooses(monkeypatch, haproxy):
    monkeypatch.setenv("RAY_SERVE_ENABLE_HA_PROXY", haproxy)
    config = app.build({})._bound_deployment._deployment_config.request_router_config
    assert config.is_default_request_router() == (haproxy == "1")
    assert config.request_router_class.endswith(".SessionRouter") == (haproxy == "0")


def test_the_manifests_balance_as_the_embedded_ray_does(monkeypatch):
    monkeypatch.delenv(BALANCE_VARIABLE, raising=False)
    maps = yaml.safe_load((K8S / "base" / "kustomization.yaml").read_text())["configMapGenerator"]
    (environment,) = [each for each in maps if each["name"] == "headwatch-environment"]
    assert f"{BALANCE_VARIABLE}={haproxy_balance()[BALANCE_VARIABLE]}" in environment["literals"]


def test_a_users_own_way_to_balance_keeps_splicing_off(monkeypatch):
    monkeypatch.setenv(BALANCE_VARIABLE, "leastconn")
    assert haproxy_balance() == {BALANCE_VARIABLE: "leastconn\nno option splice-request"}
