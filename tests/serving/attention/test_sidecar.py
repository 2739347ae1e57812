"""What becomes of fingerprints that no sidecar takes."""

from prometheus_client import REGISTRY

from pipelines.formats.entries import Entry
from serving.attention.sidecar import Fingerprints
from tests.pipelines.rig import new_report


def test_without_a_sidecar_the_queue_is_bounded_and_the_rest_is_counted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the path of a socket must be short
    fingerprints, subject = Fingerprints("ipc://nobody"), new_report().subject
    for step in range(10_050):
        fingerprints.send(subject, Entry(step, b"", {"vector": [0.0] * 20, "manifold": "unknown"}))
    fingerprints.socket.close()
    name = "headwatch_sidecar_fingerprints_total"
    counts = [REGISTRY.get_sample_value(name, {"outcome": each}) for each in ("queued", "dropped")]
    assert counts == [10_000, 50]
