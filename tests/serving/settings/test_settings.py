"""Flags, the environment and the application's arguments, and the mistakes that need no model."""

import json
import os
import socket
import subprocess
import sys

import pytest
from joblib.externals.loky.backend import context

from pipelines.errors import UserError
from serving import app
from serving.cli.arguments import parse, read_settings
from serving.placement import check_machine, divide_cores, divide_gpus
from serving.settings.model import DEFAULT_MODEL, Settings
from serving.settings.selection import choose
from serving.settings.sources import load_settings
from tests.support.harness import ASCII, HEADWATCH


def headwatch(*arguments, **env):
    """Its exit status, output and messages, and the heavy packages that it loaded."""
    command = [sys.executable, "-X", "importtime", HEADWATCH, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    lines = result.stderr.splitlines()
    imported = {line.split()[-1] for line in lines if line.startswith("import time:")}
    assert "serving.cli.arguments" in imported
    messages = [line for line in lines if not line.startswith("import time:")]
    return result.returncode, result.stdout, messages, imported & {"torch", "ray", "vllm"}


def assert_mistake(arguments, *causes):
    status, output, messages, heavy = headwatch(*arguments)
    assert (status, output, len(messages), heavy) == (2, "", 1, set()), messages
    assert all(cause in messages[0] for cause in ("headwatch: ", *causes)), messages


@pytest.mark.parametrize("command", [[], ["serve"], ["run"], ["scan"], ["check"]])
def test_help_loads_nothing_heavy(command):
    status, output, messages, heavy = headwatch(*command, "--help", **ASCII)
    assert (status, messages, heavy) == (0, [], set())
    assert output.startswith(" ".join(["usage: headwatch", *command]))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("sevre", "invalid choice"),
        ("serve --intreval 3", "did you mean --interval?"),
        ("serve --max-modle-len=9", "did you mean --max-model-len?"),
        ("serve one two", "unexpected argument 'two'"),
        ("serve one --model two", "two models are given"),
        ("serve --policy a.yaml --policy b.yaml", "--policy is given twice"),
        ("serve --layers 3 --layers 7", "--layers is given twice"),
        ("serve --interval 0", "--interval cannot be '0'"),
        ("serve --layers first", "numbers such as 3,7"),
        ("serve --svd-method qr", "'gram', 'randomized' or 'lanczos'"),
        ("serve --host 0.0.0.0", "--no-auth"),
        ("serve --port 9000 --metrics-port 9000", "both 9000"),
        ("run", "--prompt"),
        ("run --prompt=", "--prompt is empty"),
        ("run --prompt a --max-tokens 0", "at least 1"),
        ("run --prompt a --url 127.0.0.1:9 --rank 2", "--rank cannot change the server"),
        ("scan", "FILE"),
        ("scan no-such-file", "cannot find the file or folder 'no-such-file'"),
        ("scan - --url=", "--url is empty"),
        ("scan - --url 127.0.0.1:9 --model gpt2", "--model cannot change the server"),
    ],
)
def test_a_mistake_gets_one_message_and_loads_nothing_heavy(arguments, cause):
    assert_mistake(arguments.split(), cause)


@pytest.mark.parametrize("flag", ["--port", "--metrics-port"])
def test_a_taken_port(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_mistake(["run", "--prompt=a", flag, port], f"port {port}", f"another {flag}")


@pytest.mark.parametrize("flag", ["--url", "--ray-address"])
def test_an_address_where_nothing_listens(flag):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert_mistake(["run", "--prompt=a", flag, address], "cannot reach", address)


def test_check_prints_the_rules_in_any_locale(tmp_path):
    policy = tmp_path / "policy.yaml"
    policy.write_bytes("rules: [{name: σ, signal: svd.ratio, above: 40, action: flag}]".encode())
    status, output, messages, _ = headwatch("check", policy, **ASCII)
    assert (status, messages) == (0, [])
    assert output.endswith("rules: 1\n  \\u03c3: flag when svd.ratio is above 40\n")


@pytest.mark.parametrize("command", [["check"], ["run", "--prompt=a", "--policy"]])
def test_an_unknown_policy_key(tmp_path, command):
    (tmp_path / "policy.yaml").write_text("timeout_second: 3")
    status, _, (message,), heavy = headwatch(*command, tmp_path / "policy.yaml")
    assert status == 2
    assert "did you mean timeout_seconds?" in message
    assert not heavy & {"ray", "vllm"}


def test_flags_of_vllm_are_passed_on_and_do_not_swallow_the_model():
    line = "serve --enforce-eager gpt2 --max_model_len 9 -O3 --attention-capture-layers=3,-1"
    settings = read_settings(parse([*line.split(), "-cc.mode=0"]))
    assert (settings.model, settings.layers) == ("gpt2", (3, -1))
    assert " ".join(settings.vllm_flags) == "--enforce-eager --max-model-len 9 -O 3 -cc.mode 0"


@pytest.mark.parametrize(
    ("line", "model"),
    [
        ("--api-key a --api-key b", DEFAULT_MODEL),
        ("--api-key a b", DEFAULT_MODEL),
        ("--api-key=a --api_key b owner/name", "owner/name"),
        ("--api-key a b /tmp --interval 4", "/tmp"),
        ("gpt2 --api-key a b", "gpt2"),
    ],
)
def test_every_key_counts_and_the_model_is_none(line, model):
    settings = read_settings(parse(["serve", *line.split()]))
    assert ([key.get_secret_value() for key in settings.api_key], settings.model) == (
        ["a", "b"],
        model,
    )


def test_several_keys_in_the_environment_or_the_arguments():
    settings = load_settings({"api_key": ["a", 7]}, {"HEADWATCH_OPERATOR_KEY": " c  d"})
    keys = settings.api_key + settings.operator_key
    assert [key.get_secret_value() for key in keys] == ["a", "7", "c", "d"]
    with pytest.raises(UserError, match="--api-key cannot be this"):
        load_settings({"api_key": ""}, {})


def test_a_repeated_list_of_vllms_is_joined():
    line = "serve --allowed-media-domains a b --enforce-eager --allowed-media-domains c"
    assert (
        " ".join(parse(line.split()).vllm_flags) == "--allowed-media-domains a b c --enforce-eager"
    )


@pytest.mark.parametrize("name", ["HEADWATCH_APIKEY", "headwatch_api_key", "HEADWATCH_API_KEYS"])
def test_a_misspelt_variable_is_not_passed_over(name):
    with pytest.raises(UserError, match="did you mean HEADWATCH_API_KEY"):
        load_settings({}, {name: "a"})
    assert load_settings({}, {"HEADWATCH_SERVE_SVC_PORT": "tcp://a:1"}) == Settings()


@pytest.mark.parametrize("prefix", ["GLASSBOX", "WHITEBOX"])
def test_the_svd_variables(prefix):
    values = {"HEADS": "[0, 4]", "INTERVAL": "16", "RANK": "2", "METHOD": "Lanczos"}
    s = load_settings({}, {f"{prefix}_SVD_{name}": value for name, value in values.items()})
    assert (s.heads, s.interval, s.rank, s.svd_method) == ((0, 4), 16, 2, "lanczos")


def test_a_flag_wins_over_our_variable_and_that_over_its_alias():
    environ = {"GLASSBOX_SVD_RANK": "1", "HEADWATCH_RANK": "2", "HEADWATCH_INTERVAL": ""}
    assert load_settings({}, environ) == Settings(rank=2)
    assert load_settings({"rank": "3"}, environ).rank == 3


def test_flags_of_vllm_come_from_the_environment_too():
    environ = {"HEADWATCH_ENABLE_PREFIX_CACHING": "off", "HEADWATCH_SERVED_MODEL_NAME": "a 'b c'"}
    flags = ("--disable-prefix-caching", "--served-model-name", "a", "b c")
    assert load_settings({}, environ).vllm_flags == flags


def test_the_spelling_that_vllm_hides_from_its_help():
    flag = "--no-enable-prefix-caching"
    assert parse(["serve", flag]).vllm_flags == [flag]


def test_a_bad_variable_is_named():
    with pytest.raises(UserError, match="WHITEBOX_SVD_RANK cannot be 'four'"):
        load_settings({}, {"WHITEBOX_SVD_RANK": "four"})


def test_the_arguments_of_the_application():
    overrides = {"rope_theta": 5}
    arguments = {"layers": [1, 2], "svd-method": "lanczos", "replicas": 1, "analyzers": 3}
    replica = app.build({**arguments, "hf_overrides": overrides})._bound_deployment
    settings, _, _, pool, *_ = replica.init_args
    assert (settings.layers, settings.svd_method) == ((1, 2), "lanczos")
    assert settings.vllm_flags == (f"--hf-overrides={json.dumps(overrides)}",)
    assert (replica.num_replicas, pool._bound_deployment.num_replicas) == (1, 3)
    with pytest.raises(UserError, match="did you mean layers"):
        app.build({"layer": 1})


@pytest.mark.parametrize(
    ("selection", "usable", "chosen"),
    [
        ("auto", range(30), (7, 15, 22, 29)),
        ("auto", [5, 11], (5, 11)),
        ("all", [5, 11], (5, 11)),
        ("mid", range(30), (21,)),
        ("mid_full", range(3, 30, 4), (19,)),
        ("last", [5, 11], (11,)),
        ((-1, 3, 29), range(30), (3, 29)),
    ],
)
def test_choosing_layers(selection, usable, chosen):
    assert choose("layer", selection, list(usable), 30) == chosen


@pytest.mark.parametrize(
    ("settings", "gpus", "shares"),
    [
        ({}, 0, (0, 0)),
        ({}, 1, (0.9, 0.1)),
        ({"analyzers": 7}, 1, (0.9006, 0.0142)),
        ({"max_analyzers": 3}, 1, (0.9001, 0.0333)),
        ({"analyzer_gpus": 0}, 1, (1, 0)),
        ({"analyzers": 2}, 2, (1, 0.05)),  # they have a GPU to themselves
        ({"replicas": 2}, 2, (0.9, 0.1)),
        ({"analyzer_gpus": 1}, 2, (1, 1)),
        ({"replica_gpus": 1, "analyzer_gpus": 1, "replicas": 3}, 0, (1, 1)),  # yet to come
        ({"replica_gpus": 0.9}, 0, (0.9, 0.1)),
        ({"replica_gpus": 0}, 4, (0, 0)),
        ({"tensor_parallel_size": 2}, 2, (0.9, 0.1)),
        ({"tensor_parallel_size": 2}, 3, (1, 0.1)),
    ],
)
def test_dividing_gpus(settings, gpus, shares):
    assert divide_gpus(Settings(**settings), gpus) == shares


@pytest.mark.parametrize(
    ("settings", "allowed", "threads"),
    [({}, 8, 4), ({}, 1, 1), ({"replicas": 2, "tensor_parallel_size": 2}, 16, 2)],
)
def test_only_the_cores_that_may_be_used_are_divided(monkeypatch, settings, allowed, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setattr(context, "_cpu_count_cgroup", lambda count: count)  # this machine's quota
    assert divide_cores(Settings(**settings)) == threads


@pytest.mark.parametrize(
    ("settings", "gpus", "cause"),
    [
        ({"analyzer_gpus": 0.1}, 0, "there is none"),
        ({"replicas": 2}, 1, "lower --replicas"),
        ({"replicas": 2, "tensor_parallel_size": 2}, 3, "needs 2 GPUs, and there are 3"),
        ({"analyzer_gpus": 0.3, "analyzers": 2}, 1, "less than half"),
        ({"node_groups": True}, 1, "--node-groups is for a cluster"),
        ({"replica_gpus": 1}, 1, "--replica-gpus is for a cluster"),
    ],
)
def test_too_few_gpus(settings, gpus, cause):
    with pytest.raises(UserError, match=cause):
        check_machine(Settings(**settings), gpus)
