import json
from pathlib import Path

import pytest

from pipelines.errors import UserError
from pipelines.policy.clients import PolicyFile
from pipelines.policy.file import parse_policy
from pipelines.policy.rules import Policy

A, B = "a" * 64, "1" * 64
RULE = "{name: loop, signal: repetition.score, above: 0.9, action: block}"


def parse(clients, top=f"mode: enforce\ntimeout_seconds: 5\nrules: [{RULE}]"):
    return parse_policy(f"{top}\nclients: {clients}".encode(), Path("p.yaml"))


def test_a_client_inherits_keys_and_then_resolves_defaults():
    file = parse(
        f"[{{name: a, key_sha256: {A.upper()}, max_sequences: 2, timeout_seconds: }},"
        f" {{Name: b, key_sha256: [{B}], mode: monitor, rules: []}}]"
    )
    top = Policy(mode="enforce", timeout_seconds=5, rules=[file.rules[0]])
    assert [file.of(name).hash for name in ("default", "a", "gone")] == [top.hash] * 3
    assert (type(file.of("a")), top.on_unchecked) == (Policy, "block")
    assert file.of("b").model_dump() == Policy(timeout_seconds=5).model_dump()
    assert {key: client.name for key, client in file.by_key.items()} == {A: "a", B: "b"}
    stored = PolicyFile.model_validate(json.loads(file.model_dump_json(exclude_none=True)))
    assert stored.hash == file.hash != top.hash
    enforcing = parse(f"[{{name: a, key_sha256: {A}, mode: enforce}}]", "mode: monitor")
    assert (enforcing.on_unchecked, enforcing.of("a").on_unchecked) == ("allow", "block")


@pytest.mark.parametrize(
    ("clients", "cause"),
    [
        ("[{name: a, key_sha256: ''}]", "client 1: key_sha256: must be the key's hash"),
        ("[{name: a}]", "client 1: key_sha256: Field required"),
        ("[{name: a, key_sha256: hw-secret}]", "client 1: key_sha256: must be the key's hash"),
        (f"[{{name: Default, key_sha256: {A}}}]", "that of --api-key"),
        (f'[{{name: "a\\0b", key_sha256: {A}}}]', "printable"),
        (f"[{{name: a, key_sha256: {A}}}, {{name: a, key_sha256: {B}}}]", "two clients are named"),
        (f"[{{name: a, key_sha256: {A}}}, {{name: b, key_sha256: {A}}}]", "the same key"),
        (f"[{{name: a, key_sha256: {A}, max_sequence: 1}}]", "did you mean"),
        (f"[{{name: a, key_sha256: {A}, rules: [{{name: x}}]}}]", "client 1: rule 1: signal"),
        (f"[{{name: a, key_sha256: {A}, clients: []}}]", "unknown key 'clients'"),
        ("[" + "a, " * 2049 + "]", "2048 clients"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_no_key_is_shown(clients, cause):
    with pytest.raises(UserError) as error:
        parse(clients)
    assert (cause in str(error.value), "secret" in str(error.value)) == (True, False), error.value


@pytest.mark.parametrize("clients", ["", "[]", "[{name: a, key_sha256: []}]"])
def test_removing_the_last_key_lets_nobody_in(clients):
    file = parse(clients)
    stored = PolicyFile.model_validate(json.loads(file.model_dump_json(exclude_none=True)))
    assert (file.clients is None, file.by_key, stored.hash) == (False, {}, file.hash)


def test_a_clients_rule_must_fit_the_server():
    rule = "{name: x, signal: svd.ratio, layer: 9, above: 1, action: flag}"
    with pytest.raises(UserError, match="client 'a': rule 'x' reads layer 9"):
        parse(f"[{{name: a, key_sha256: {A}, rules: [{rule}]}}]").prepare((0,), (0,), None)
