"""One Prometheus endpoint, in the first policy actor, that asks the other parts when scraped.

Ray's own exporter would rename these metrics (`ray_headwatch_...`, `ray_vllm_...`) and delay them.
"""

import asyncio
import errno
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import httpx
import prometheus_client
import ray
from prometheus_client import REGISTRY, CollectorRegistry, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from pydantic import SecretStr

from pipelines.actors.calls import call_all, handle_of
from pipelines.actors.cluster import authorization
from pipelines.bearer import bearer_token, matches_any_key
from pipelines.log import logger

TIMEOUT_SECONDS = 3
BIND_SECONDS = 30  # to wait for the port, which a policy actor that is being replaced still holds
SUMMED = {"headwatch_live_sequences"}  # added up over replicas, and not labelled by replica

prometheus_client.disable_created_metrics()


def collect(**labels: str) -> list[Metric]:
    """This process's own and vLLM's metrics, with `labels` that tell it from its peers."""
    families = [f for f in REGISTRY.collect() if f.name.startswith(("headwatch", "vllm", "http"))]
    for family in families:
        if family.name not in SUMMED:
            family.samples = [s._replace(labels=s.labels | labels) for s in family.samples]
    return families


class Endpoint(NamedTuple):
    host: str
    port: int
    tokens: tuple[SecretStr, ...] | None = None  # a scrape of scores needs one; None: no key is set
    peers: tuple[str, ...] = ()  # the deployments whose metrics it serves too
    policy_actors: tuple[str, ...] = ()  # the same, for the policy actors after the first


def serve_metrics(endpoint: Endpoint, own: Callable[[bool], list[Metric]]) -> None:
    """`own` gives this actor's metrics. Policy actors are told whether the scrape has a token."""
    peers, policy_actors = ([*map(handle_of, n)] for n in (endpoint.peers, endpoint.policy_actors))
    loop = asyncio.get_running_loop()

    def app(environ: dict[str, Any], respond: Any) -> Any:
        token = bearer_token(environ.get("HTTP_AUTHORIZATION", ""))
        has_token = matches_any_key(token, endpoint.tokens or ())
        asked = [(each,) for each in peers] + [(each, has_token) for each in policy_actors]
        registry = CollectorRegistry()
        registry.register(_Scrape(own(has_token), asked, loop))
        return prometheus_client.make_wsgi_app(registry)(environ, respond)

    deadline, empty = time.monotonic() + BIND_SECONDS, CollectorRegistry()
    while True:
        try:
            server, _ = prometheus_client.start_http_server(endpoint.port, endpoint.host, empty)
            return server.set_app(app)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


@dataclass(eq=False)
class _Scrape(Collector):
    """Gathers the metrics of this process, of the other actors, and of Serve on each node."""

    own: list[Metric]
    asked: list[tuple]  # each deployment's handle, and the arguments of its method `metrics`
    loop: asyncio.AbstractEventLoop  # the actor's, since Serve's handles work on no other

    def collect(self) -> Iterator[Metric]:
        calls = [_of_deployment(*each) for each in self.asked]
        calls += [asyncio.to_thread(_of_serve, node) for node in ray.nodes() if node["Alive"]]
        parts = [asyncio.run_coroutine_threadsafe(call, self.loop) for call in calls]
        families = {family.name: family for family in self.own}
        for part in parts:
            if error := part.exception():
                logger.warning("A scrape lacks some metrics: %r", error)
                continue
            for family in part.result():
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        for family in families.values():
            if family.name in SUMMED:
                total = sum(sample.value for sample in family.samples)
                family.samples = [family.samples[0]._replace(value=total)]
            yield family


async def _of_deployment(handle: Any, *args: Any) -> list[Metric]:
    answers, _ = await call_all(handle, TIMEOUT_SECONDS, "metrics", *args)
    return [family for answer in answers for family in answer]


def _of_serve(node: dict) -> list[Metric]:
    host, port = node["NodeManagerAddress"], node["MetricsExportPort"]
    url = httpx.URL(scheme="http", host=host, port=port, path="/metrics")
    page = httpx.get(url, headers=authorization(), timeout=TIMEOUT_SECONDS, trust_env=False)
    lines = (line for line in page.raise_for_status().text.splitlines() if "ray_serve_" in line)
    return list(text_string_to_metric_families("\n".join(lines)))
