"""Where the pods may connect, by Kubernetes' rules for a NetworkPolicy. Nothing is sent."""

from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from tests.k8s.tools import VARIANTS, built, environment, find, groups

each_variant = pytest.mark.parametrize("variant", VARIANTS)
PUBLIC = ["18.244.202.60", "2600:9000:275b::1"]
METADATA = [
    "169.254.169.254",
    "169.254.170.23",
    "100.100.100.200",
    "168.63.129.16",
    "fd00:ec2::254",
]
PRIVATE = ["10.96.0.1", "172.31.255.1", "192.168.0.1", "127.0.0.1", "fd12::1", "fe80::1"]


class Peer(NamedTuple):
    address: str = "10.244.0.7"
    labels: dict | None = None  # if it is a pod
    namespace: str = "headwatch"


def pods(variant):
    """The head first."""
    return [Peer(labels=group["template"]["metadata"]["labels"]) for group in groups(variant)]


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def names(entry, peer):
    if block := entry.get("ipBlock"):
        ranges = [block["cidr"], *block.get("except", ())]
        inside, *excepted = (ip_address(peer.address) in ip_network(each) for each in ranges)
        return inside and not any(excepted)
    name = "kubernetes.io/metadata.name"
    namespaces = entry.get("namespaceSelector", {"matchLabels": {name: "headwatch"}})
    return (
        peer.labels is not None
        and selects(namespaces, {name: peer.namespace})
        and selects(entry.get("podSelector", {}), peer.labels)
    )


def reaches(variant, pod, peer, port, protocol="TCP"):
    return permits(variant, "Egress", pod, peer, port, protocol)


def admits(variant, pod, peer, port):
    return permits(variant, "Ingress", pod, peer, port, "TCP")


def permits(variant, kind, pod, peer, port, protocol):
    def allows(rule):
        ports = [(each["port"], each.get("protocol", "TCP")) for each in rule.get("ports", ())]
        entries = rule.get("to" if kind == "Egress" else "from")
        named = not entries or any(names(entry, peer) for entry in entries)
        return named and (not ports or (port, protocol) in ports)

    specs = [thing["spec"] for thing in built(variant) if thing["kind"] == "NetworkPolicy"]
    specs = [s for s in specs if kind in s["policyTypes"] and selects(s["podSelector"], pod.labels)]
    return not specs or any(allows(rule) for spec in specs for rule in spec.get(kind.lower(), ()))


@each_variant
def test_the_pods_reach_all_that_they_need(variant):
    traces = find(variant, "ConfigMap", "headwatch-traces")["data"]
    endpoint = urlsplit(traces["OTEL_EXPORTER_OTLP_ENDPOINT"])
    collector = Peer(labels=find(variant, "Service", endpoint.hostname)["spec"]["selector"])
    resolvers = [Peer(labels={"k8s-app": "kube-dns"}, namespace="kube-system")]
    resolvers += [Peer("169.254.20.10"), Peer("10.96.0.10")]  # a node's cache answers at both
    needs = [(other, port) for other in pods(variant) for port in (6379, 10002, 43117)]
    needs += [(resolver, 53, protocol) for resolver in resolvers for protocol in ("UDP", "TCP")]
    needs += [(collector, endpoint.port), *((Peer(address), 443) for address in PUBLIC)]
    needs += [(Peer(labels={"headwatch-egress": "allowed"}, namespace="sidecar"), 9001)]
    for pod in pods(variant):
        assert [need for need in needs if not reaches(variant, pod, *need)] == []
    head = pods(variant)[0]
    assert all(reaches(variant, head, Peer("172.18.0.2"), port) for port in (443, 6443))


@each_variant
def test_metadata_services_and_private_addresses_are_closed(variant):
    head, *workers = pods(variant)
    others = [Peer(labels={"app": "database"}), Peer(labels=head.labels, namespace="other")]
    for peer in [*map(Peer, METADATA + PRIVATE), *others]:
        for port in (80, 988, 4317, 5432, 8080, 10250):
            assert not any(reaches(variant, pod, peer, port) for pod in (head, *workers)), peer
        for port in (443, 6443):  # the head has these for the API server
            assert not any(reaches(variant, pod, peer, port) for pod in workers), peer
    assert not any(reaches(variant, pod, Peer(PUBLIC[0]), 80) for pod in (head, *workers))


def test_only_the_head_reaches_the_database_which_reaches_nothing():
    variant = "overlays/postgres"
    service = find(variant, "Service", urlsplit(environment(variant)["HEADWATCH_STORE"]).hostname)
    template = find(variant, "StatefulSet", service["metadata"]["name"])["spec"]["template"]
    database, (head, *workers) = Peer(labels=template["metadata"]["labels"]), pods(variant)
    assert selects({"matchLabels": service["spec"]["selector"]}, database.labels)
    assert [port["port"] for port in service["spec"]["ports"]] == [5432]
    assert reaches(variant, head, database, 5432)
    assert admits(variant, database, head, 5432)
    assert not any(reaches(variant, pod, database, 5432) for pod in workers)
    others = [*workers, Peer(labels={}), head._replace(namespace="other"), Peer(PUBLIC[0])]
    assert not any(admits(variant, database, peer, 5432) for peer in others)
    for peer in (head, *map(Peer, PUBLIC + METADATA + PRIVATE)):
        assert not any(reaches(variant, database, peer, port) for port in (53, 443, 8000))
