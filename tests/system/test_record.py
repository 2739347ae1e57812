"""From a real server's recording to `read_recording` and `headwatch analyze`; and `capture`."""

import json
import os
import resource
import shutil
import socket
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

import serving as library
from pipelines import read_recording
from pipelines.errors import UserError
from serving.embedded.ports import free_ports
from tests.k8s.tools import running, tool
from tests.support.harness import HEADWATCH, POISON, save_tiny_model, serving, wait_until
from tests.support.oracle import Oracle, assert_report_matches, assert_rows_match

LAYERS, HEADS, INTERVAL, CHUNK = (1, 3), (0, 1, 3), 4, 64
FLAGS = [
    "--dtype=float32",
    *("--layers=1,3", "--heads=0,1,3", f"--interval={INTERVAL}", "--rank=3", "--keep-text"),
    *("--record=recording", "--record-bytes=24MiB", "--policy=policy.yaml"),
    *(f"--max-num-batched-tokens={CHUNK}", "--max-num-seqs=16", "--shadow-bytes=64MiB"),
]
# A trend exists from step 12, and a ratio from length 8.
POLICY = "rules: [{name: long, signal: svd.trend, above: -1000, action: flag}]"
DRIFT = "{name: drift, signal: example.drift, above: 0, for_windows: 4, action: flag}"
CHANGED = """
mode: enforce
rules:
  - {name: wide, signal: svd.ratio, above: 0, action: block}
  - {name: never, signal: example.drift, above: 1, action: block}
"""
LONG = list(range(100, 100 + 2 * CHUNK + 9))


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return Oracle(save_tiny_model(tmp_path_factory.mktemp("model"), tags={3: "<x>"}))


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    """Installs the example, for the processes that these tests start."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(Path(__file__).parents[2] / "examples" / "plugin", folder / "source")
    options = "--no-deps", "--no-build-isolation", "--no-index", f"--target={folder / 'site'}"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--quiet", *options, source], check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder / "site"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory, oracle):
    folder = tmp_path_factory.mktemp("record")
    (folder / "policy.yaml").write_text(POLICY.replace("]", f", {DRIFT}]"))
    with serving(oracle.name, FLAGS, folder) as server:
        server.recording = folder / "recording"
        yield server


def test_the_start_fits_a_screen_and_has_its_one_real_warning(server):
    lines = [line for line in server.log.read_text().splitlines() if "s so far" not in line]
    rows, columns = 24, 80
    assert sum(len(line) // columns + 1 for line in lines) <= rows, lines
    (warning,) = [line for line in lines if "WARNING" in line]
    assert "The KV cache gets" in warning


def recorded(server, outcome="written"):
    return server.metric("headwatch_recorded_sequences_total", outcome=outcome)


@pytest.fixture(scope="module")
def traffic(server, tmp_path_factory):
    """The choices of some mixed requests, and a copy of their recording."""
    asked = [
        ([10], 1, {}),
        ([10, 11], 3, {}),
        (LONG, 14, {}),
        ([[20, 21, 22], [30] * 9], 9, {"n": 2, "temperature": 1, "seed": 0}),
        ([12, POISON, 13], 2, {}),
    ]
    with ThreadPoolExecutor() as threads:
        answers = [*threads.map(lambda each: server.complete(*each[:2], **each[2]), asked)]
    answers.append(server.complete([*LONG, 9], 13))
    assert server.metric("vllm:prefix_cache_hits_total") >= 2 * CHUNK
    choices = [choice for answer in answers for choice in answer["choices"]]
    wait_until(lambda: recorded(server) == len(choices))
    copy = shutil.copytree(server.recording, tmp_path_factory.mktemp("copy") / "recording")
    return {(c["monitor"]["request"], c["index"]): c for c in choices}, copy


def key(report):
    return report["request"], report["choice"]


def test_a_recording_has_transformers_rows_and_the_live_reports(server, traffic, oracle):
    choices, folder = traffic
    sequences = list(read_recording(folder))
    assert sorted(key(sequence.report) for sequence in sequences) == sorted(choices)
    for sequence in sequences:
        choice = choices[key(sequence.report)]
        assert sequence.report == choice["monitor"]
        if POISON not in sequence.token_ids:
            assert sequence.output_ids == choice["token_ids"]
            assert sequence.token_ids == choice["prompt_token_ids"] + choice["token_ids"][:-1]
            assert sequence.layers == LAYERS
            assert_rows_match(oracle, sequence, HEADS)
    assert stat.S_IMODE(server.recording.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in server.recording.iterdir()} == {0o600}


def test_an_installed_plug_in_reads_the_keys_and_fires_a_rule(server, traffic, oracle):
    (choice,) = [each for each in traffic[0].values() if each["prompt_token_ids"] == LONG]
    keys = []
    hooks = [
        oracle.model.model.layers[layer].self_attn.k_proj.register_forward_hook(
            lambda _, __, output: keys.append(output[0].detach())
        )
        for layer in LAYERS
    ]
    oracle.model(torch.tensor([LONG + choice["token_ids"][:-1]]))
    for hook in hooks:
        hook.remove()
    prompt, output = torch.cat(keys, 1)[len(LONG) - 32 :].split(32)
    drift = (1 - torch.cosine_similarity(prompt.mean(0), output.mean(0), 0).item()) / 2
    (fired,) = [each for each in choice["monitor"]["fired"] if each["rule"] == "drift"]
    assert (fired["step"], fired["value"]) == (14, pytest.approx(drift, abs=1e-4))
    assert server.metric("headwatch_signal_example_drift_count") > 0


def analyze(*arguments, **options):
    command = [HEADWATCH, "analyze", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def reports_in(folder):
    return {key(r): r for r in map(json.loads, (folder / "reports.jsonl").read_text().splitlines())}


def assert_alike(ours, live, place="report"):
    """But for the rounding that batches of other shapes bring."""
    if isinstance(live, dict | list):
        assert len(ours) == len(live), place
        for name in live if isinstance(live, dict) else range(len(live)):
            assert_alike(ours[name], live[name], f"{place}.{name}")
    else:
        assert ours == (pytest.approx(live, 1e-4, 1e-5) if isinstance(live, float) else live), place


def test_analyze_gives_the_live_reports_and_names_what_it_skips(traffic, tmp_path):
    choices, whole = traffic
    folder = shutil.copytree(whole, tmp_path / "recording")
    data = max(folder.iterdir()).read_bytes()
    (folder / "0-cut.arrows").write_bytes(data[: len(data) // 2])
    (folder / "notes.txt").write_text("not Arrow")
    done = analyze("recording", "--out=recording/out", "--analyzers=2", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    assert f"Skipped {folder}/0-cut.arrows: it is truncated" in done.stderr
    assert f"Skipped {folder}/notes.txt: it is no file of a recording" in done.stderr
    assert f"Sequences: {len(choices)}. With another verdict than recorded: 0." in done.stdout
    reports = reports_in(out := folder / "out")
    assert sorted(reports) == sorted(choices)
    assert {(r["status"], r["action"]) for r in reports.values()} == {
        ("checked", "allow"),
        ("checked", "flag"),
        ("unchecked", "allow"),
    }
    for name, report in reports.items():
        assert report.pop("recorded")["action"] == report["action"]
        assert_alike(report, choices[name]["monitor"])
    windows = [window for report in reports.values() for window in report["windows"]]
    ratios = pq.read_table(out / "windows.parquet")["svd.ratio"].to_pylist()
    assert ratios == [window["signals"]["svd.ratio"] for window in windows]
    values = pq.read_table(out / "heads.parquet")["singular_values"].to_pylist()
    assert values == [head["singular_values"] for window in windows for head in window["heads"]]
    drifts = pq.read_table(out / "windows.parquet")["example.drift"].to_pylist()
    assert drifts == [window["signals"]["example.drift"] for window in windows]
    assert set(pq.read_table(out / "fired.parquet")["rule"].to_pylist()) == {"long", "drift"}
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o600}


def test_a_changed_policy_changes_the_verdicts_in_an_object_store(traffic, tmp_path):
    choices, folder = traffic
    shutil.copytree(folder, tmp_path / "store" / "bucket" / "week")
    (tmp_path / "policy.yaml").write_text(CHANGED)
    (port,) = free_ports(1)
    store = [
        tool("rclone"),
        "serve",
        "s3",
        f"--addr=127.0.0.1:{port}",
        "--auth-key=tester,secret-words",
    ]
    query = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=none"
    week, out = (f"s3://tester:secret-words@bucket/{name}{query}" for name in ("week", "out"))

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([*store, "--config=", tmp_path / "store"], tmp_path / "log"):
        wait_until(listening)
        env = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
        env["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"  # rclone takes no chunked upload
        done = analyze(week, "--out", out, "--policy", tmp_path / "policy.yaml", env=env)
    assert done.returncode == 0, done.stderr
    assert "secret" not in done.stdout + done.stderr
    assert all(
        line.startswith(("Starting", "Analyzing")) for line in done.stderr.split("\n") if line
    )
    reports, changed = reports_in(tmp_path / "store" / "bucket" / "out"), 0
    assert sorted(reports) == sorted(choices)
    for name, report in reports.items():
        live = choices[name]["monitor"]
        first = next((window["step"] for window in live["windows"] if window["length"] >= 8), None)
        blocked = bool(first or live["reason"])
        assert (report["action"], report["enforced"]) == ("block" if blocked else "allow", blocked)
        assert [fired["step"] for fired in report["fired"]] == [first] * bool(first)
        changed += report["action"] != live["action"]
    assert 0 < changed < len(choices)
    assert f"With another verdict than recorded: {changed}." in done.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("absent --out=out", "there is no"),
        ("empty --out=out", "has no files"),
        ("recording --out=recording", "the recording's own folder"),
        ("newer --out=out", "recording format 3 is newer than 2; upgrade Headwatch"),
        ("recording --out=out --policy=layer.yaml", "the watched layers are 1, 3"),
        ("recording --out=layer.yaml/out", "cannot write in"),
        ("ftp://me:secret@store/week --out=out", "such as s3://"),
    ],
)
def test_analyze_refuses_with_the_cause(traffic, tmp_path, arguments, cause):
    data = min(shutil.copytree(traffic[1], tmp_path / "recording").iterdir()).read_bytes()
    for name in ("empty", "newer"):
        (tmp_path / name).mkdir()
    one = b"\x01\0\0\x002\0\0\0\x13\0\0\0headwatch.recording"  # a value, and then its key
    assert data.count(one) == 1
    (tmp_path / "newer" / "a.arrows").write_bytes(data.replace(one, one.replace(b"2", b"3")))
    (tmp_path / "layer.yaml").write_text(POLICY.replace("above", "layer: 0, above"))
    done = analyze(*arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert cause in done.stderr
    assert "secret" not in done.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("traffic")
def test_a_disk_that_refuses_stops_the_recording_and_nothing_else(server):
    (replica,), before = server.actors("Replica"), set(server.recording.iterdir())
    limits = replica.rlimit(resource.RLIMIT_FSIZE)
    replica.rlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
    try:
        assert server.complete(LONG, 6)["choices"][0]["monitor"]["status"] == "checked"
        wait_until(lambda: recorded(server, "disk") == 1)
    finally:
        replica.rlimit(resource.RLIMIT_FSIZE, limits)
    assert set(server.recording.iterdir()) == before
    wait_until(lambda: "takes no more: File too large" in server.log.read_text())
    server.complete(LONG, 6)
    wait_until(lambda: recorded(server) == len(before) + 1)


@pytest.mark.usefixtures("traffic")
def test_the_cap_holds(server):
    for _ in range(11):
        assert server.complete([40] * 1000, 1)["choices"][0]["monitor"]["status"] == "checked"
    wait_until(lambda: recorded(server, "cap"))
    server.wait_until_idle()
    assert (
        20 * 2**20 < sum(path.stat().st_size for path in server.recording.iterdir()) <= 24 * 2**20
    )


def test_capture_gives_transformers_rows_without_ray(oracle, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serving.py").write_text("raise SystemExit('a user's own file')")
    prompts = ["w10 w11 w12", torch.tensor(LONG), [{"role": "user", "content": "w20 w21"}]]
    expected = [[10, 11, 12], LONG, [20, 21]]
    options = {
        "dtype": "float32",
        "interval": INTERVAL,
        "max_num_batched_tokens": CHUNK,
        "max_num_seqs": 4,
    }
    sequences = library.capture(oracle.name, prompts, layers=[0, -1], max_tokens=10, **options)
    for sequence, prompt in zip(sequences, expected, strict=True):
        output = oracle.greedy(prompt, 10)
        assert (sequence.token_ids, sequence.output_ids) == (prompt + output[:-1], output)
        assert_rows_match(oracle, sequence, range(4))
        assert_report_matches(
            oracle, sequence.report, prompt, output, interval=INTERVAL, layers=(0, 3)
        )
    code = "import serving, sys; serving.capture; assert not {'ray', 'vllm'} & {*sys.modules}"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ([1, 2], {}, "a prompt cannot be 1"),
        ("w1", {"max_tokens": 0}, "max_tokens cannot be 0"),
        ("w1", {"layres": 1}, "did you mean layers"),
        (["w1", [1, 512]], {}, "prompt 1 has a token id that is not from 0 to 511"),
    ],
)
def test_capture_refuses_with_the_cause(oracle, prompts, options, cause):
    with pytest.raises(UserError, match=cause):
        library.capture(oracle.name, prompts, **options)
