"""The manifest's own Serve application on a Ray of two nodes, watched by a real Prometheus."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml

from serving.embedded.ports import free_ports
from tests.k8s.cluster import SECRETS, VARIANT, deployed
from tests.k8s.tools import find, groups, running, tool
from tests.support.harness import SMOL, engine_of, slowed, wait_until
from tests.support.load import load

QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 40}
SCORES = "headwatch_signal_injection_score_count"


@pytest.fixture(scope="module")
def cluster():
    with deployed() as cluster:
        yield cluster


def chat(cluster):
    body = QUESTION | {"return_monitor": True, "ignore_eos": True}
    answer = cluster.http.post("/v1/chat/completions", json=body).raise_for_status().json()
    return answer["choices"][0]["monitor"]


def test_a_request_is_checked_on_another_node_than_its_model(cluster):
    (replica,), (analyzer,), (policy,) = map(cluster.actors, ("Replica", "Analyzer", "Policy"))
    assert replica["node_id"] != analyzer["node_id"] == policy["node_id"]
    report = chat(cluster)
    assert (report["status"], report["action"]) == ("checked", "allow")
    assert report["model"] == SMOL
    assert 0 <= report["windows"][0]["signals"]["injection.score"] < 1
    assert cluster.http.get("/v1/models").json()["data"][0]["max_model_len"] == 4096
    assert httpx.get(f"{cluster.url}/monitor/requests").status_code == 401


def test_the_probes_answer_without_a_token(cluster):
    container = groups(VARIANT)[1]["template"]["spec"]["containers"][0]
    ports = {52365: cluster.agent_port, 8000: cluster.worker_port}
    for kind in ("startup", "liveness", "readiness"):
        probe = container[f"{kind}Probe"]["httpGet"]
        assert httpx.get(f"http://127.0.0.1:{ports[probe['port']]}{probe['path']}").is_success


def test_prometheus_has_all_that_the_dashboard_and_the_alerts_name(cluster, tmp_path):
    (port,) = free_ports(1)
    (endpoint,) = find(".", "PodMonitor")["spec"]["podMetricsEndpoints"]
    ports = groups(".")[0]["template"]["spec"]["containers"][0]["ports"]
    assert {"name": endpoint["port"], "containerPort": 8080} in ports
    target = {"targets": [f"127.0.0.1:{cluster.metrics_port}"], "labels": {"namespace": "test"}}
    job = {"job_name": "headwatch", "metrics_path": endpoint["path"], "static_configs": [target]}
    source = endpoint["authorization"]["credentials"]  # which the operator looks up
    token = SECRETS[source["name"]][source["key"]]
    job["authorization"] = endpoint["authorization"] | {"credentials": token}
    (tmp_path / "config").write_text(
        yaml.dump({"scrape_configs": [job | {"scrape_interval": "3s"}]})
    )
    command = [tool("prometheus"), "--config.file=config", f"--web.listen-address=127.0.0.1:{port}"]

    def query(text):
        text = text.replace("$__rate_interval", "5m").replace("$namespace", "test")
        with suppress(httpx.TransportError):
            answer = httpx.get(f"http://127.0.0.1:{port}/api/v1/query", params={"query": text})
            assert answer.status_code in (200, 503), answer.text
            return answer.is_success and answer.json()["data"]["result"]

    page = json.loads(find(".", "ConfigMap", "headwatch-dashboard")["data"]["headwatch.json"])
    panels = [target["expr"] for panel in page["panels"] for target in panel["targets"]]
    alerts = [rule["expr"] for rule in find(".", "PrometheusRule")["spec"]["groups"][0]["rules"]]
    with running(command, tmp_path / "log", cwd=tmp_path):
        wait_until(lambda: query("headwatch_analyzers"))
        chat(cluster)
        wait_until(lambda: query("rate(headwatch_sequences_total[5m]) > 0"))
        for text in panels:
            wait_until(lambda text=text: any(s["value"][1] != "NaN" for s in query(text)), 30)
        for text in alerts:
            assert query(text) == []
            selectors = re.findall(r"headwatch_\w+(?:\{.*?})?", text)
            assert selectors
            assert all(map(query, selectors)), text
        assert query(SCORES)
    assert SCORES not in httpx.get(f"http://{target['targets'][0]}/metrics").raise_for_status().text


def test_scaling_the_pool_up_and_down_loses_nothing(cluster):
    def scale(count):
        cluster.deploy(analyzers=count)
        wait_until(lambda: cluster.metric("headwatch_analyzers") == count, 180, 1)

    def histories():
        return [sample.value for sample in cluster.samples("headwatch_analyzer_sequences")]

    (replica,) = cluster.actors("Replica")
    with load(cluster.url, [60, 70, 80, 90], cluster.http.headers) as answers:
        scale(2)
        wait_until(lambda: min(histories()) > 0, 180, 1)
        scale(1)
    assert {answer.outcome for answer in answers} == {"checked"}
    assert cluster.metric("headwatch_replays_total") > 0
    assert cluster.actors("Replica")[0]["pid"] == replica["pid"]
    cluster.wait_until_idle()


def test_a_pod_that_is_told_to_stop_lets_its_stream_finish(cluster):
    engine = engine_of(psutil.Process(cluster.actors("Replica")[0]["pid"]))
    with ThreadPoolExecutor() as threads, slowed(engine):
        answer = threads.submit(cluster.complete, "Once", 150, ignore_eos=True)
        wait_until(lambda: cluster.metric("headwatch_live_sequences"))
        cluster.nodes["worker"].terminate()
        wait_until(lambda: cluster.actors("Replica")[0]["state"] != "RUNNING")
        assert not answer.done()
    (choice,) = answer.result()["choices"]
    assert (len(choice["token_ids"]), choice["monitor"]["status"]) == (150, "checked")
    cluster.nodes["worker"].wait(120)


def test_the_policy_actor_names_an_actor_that_ray_kills_for_memory(cluster):
    """The only place for a replica is a node that is over its threshold from the start."""
    cluster.nodes.pop("worker").terminate()
    cluster.add_worker("small", RAY_memory_usage_threshold="0.001")
    (policy,) = cluster.actors("Policy")
    log = cluster.folder / "session_latest" / "logs" / policy["log_file_path"].lstrip("/")
    line = r"Ray killed the actor Replica \(pid \d+\) for lack of memory: the node 127.0.0.1 had"
    wait_until(lambda: re.search(line, log.read_text()), 180)
