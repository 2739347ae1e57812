from pathlib import Path

import pytest
from numpy import nan

from pipelines.errors import UserError
from pipelines.formats.profile import shipped_profile
from pipelines.policy.file import load_policy
from pipelines.policy.rules import Policy, Rule
from tests.pipelines.rig import make_finding
from tests.support.models import SMOL

ROOT = Path(__file__).parents[3]


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "policy.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_policy(path)

    return load


def rule_text(**changes):
    fields = {"name": "a", "signal": "svd.ratio", "above": 40, "action": "flag"} | changes
    return "  - " + "    ".join(f"{k}: {v}\n" for k, v in fields.items() if v is not None)


def one_rule(**changes):
    return "rules:\n" + rule_text(**changes)


def test_a_version_1_file_still_opens_with_the_same_hash():
    policy = load_policy(ROOT / "tests/samples/policy-v1.yaml")
    assert (policy.mode, policy.on_unchecked, policy.timeout_seconds) == ("monitor", "block", 2.5)
    assert list(map(str, policy.rules)) == [
        "sharp: flag when svd.ratio of layer 7, head 0 is above 40",
        "steady: block when fingerprint.drift is below 0.02 for 3 windows in a row",
    ]
    assert policy.hash == "d8430c274916"


@pytest.mark.parametrize("layers", [(7, 15, 22, 29), (3, 6, 9, 11)], ids=["SmolLM2", "gpt2"])
def test_the_example_fits_the_models_of_the_readme(layers):
    policy = load_policy(ROOT / "examples/policy.yaml")
    policy.prepare(layers, tuple(range(9)), shipped_profile(SMOL))
    assert [rule.name for rule in policy.rules] == ["injection", "loop", "stuck", "sharp"]


def test_no_file_means_monitor_mode_and_no_rules(load):
    policy = load_policy(None)
    assert (policy.mode, policy.rules, policy.on_unchecked) == ("monitor", (), "allow")
    assert load("rules: []") == load("rules:") == policy


REFUSED = [
    ("# nothing", "is empty"),
    ("- a", "expected keys such as mode"),
    ("rule: []", "unknown key 'rule'; did you mean rules"),
    ("rules: {name: a}", "rules: Input should be a list"),
    ("rules: [a]", "rule 1: expected keys such as name"),
    ("mode: monitor\nMode: monitor", "line 2: the key 'mode' is given twice"),
    ("mode: watch", "mode: .*, not 'watch'"),
    ("timeout_seconds: 0", "timeout_seconds: .*greater than 0"),
    ("timeout_seconds: 1:30", "timeout_seconds: .*number, not '1:30'"),
    ("timeout_seconds: 2026-13-45", "timeout_seconds: .*number"),
    ("timeout_seconds: !!int ten", "line 1: a policy takes no YAML tags"),
    ("version: 2\nnew_key: 1", "format 2 is newer than 1; upgrade"),
    ("version: 0", "version: "),
    ("rules: [\n", "line 2: "),
    ("rules:\n\t- name: a", r"line 2: YAML needs plain spaces, and this line has '\\t'"),
    ("mode:\xa0monitor\nrules: []", r"line 1: YAML needs plain spaces.*xa0"),
    ("mode: monitor\n---\nrules: []", "line 2: expected a single document"),
    (b"# caf\xe9\nrules: []", "save it as UTF-8"),
    ("rules: " + "[" * 600, "nested too deeply"),
    ("#" * (2**20 + 1), "larger than the limit of 1 MiB"),
    (one_rule(signal="svd.ration"), "rule 1: signal: unknown .*did you mean svd.ratio"),
    (one_rule(abve=1), "rule 1: unknown key 'abve'; did you mean above"),
    (one_rule(action=None), "rule 1: action: Field required"),
    (one_rule(above=None), "rule 1: give exactly one of above, below and false_positive_rate"),
    (one_rule(below=1), "rule 1: give exactly one of above, below and false_positive_rate"),
    (one_rule(above="nan"), "above: .*finite number"),
    (one_rule(above="yes"), "above: .*number, not 'yes'"),
    (one_rule(above="0,5"), "above: .*number, not '0,5'"),
    (one_rule(layer=-1), "layer: .*greater than or equal to 0"),
    (one_rule(head=1.5), "head: .*integer"),
    (one_rule(for_windows=0), "for_windows: .*greater than or equal to 1"),
    (one_rule(signal="fingerprint.drift", layer=7), "one value a window; remove layer"),
    (one_rule() + rule_text(), "two rules are named 'a'"),
    (one_rule(name="é") + rule_text(name="e\u0301"), "two rules are named 'é'"),
    ("untrusted_roles: [user, tol]", "untrusted_roles: .*'tool', not 'tol'"),
    ("allow_untrusted_spans: maybe", "allow_untrusted_spans: .*boolean"),
    (one_rule(above=None, false_positive_rate=0.01), "no profile has thresholds for svd.ratio"),
    (one_rule(signal="injection.score", false_positive_rate=0.01), "exactly one of above, below"),
    (one_rule(signal="injection.score", above=None, false_positive_rate=1), "less than 1"),
    (one_rule(signal="injection.score", for_windows=2), "step 1 only; remove for_windows"),
]


@pytest.mark.parametrize(("text", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_mistake_gets_one_line_that_names_the_file_and_the_cause(load, text, message):
    with pytest.raises(UserError, match=message) as caught:
        load(text)
    assert "policy.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot read policy .*gone\.yaml: No such file"):
        load_policy(tmp_path / "gone.yaml")


def test_too_many_rules_are_refused():
    rules = [{"name": n, "signal": "lsh.mass", "above": 1, "action": "flag"} for n in range(4097)]
    assert len(Policy(rules=rules[:-1]).rules) == 4096
    with pytest.raises(ValueError, match="4097 rules are more than the limit of 4096"):
        Policy(rules=rules)


def test_values_are_read_as_they_are_written(load):
    [rule] = load(one_rule(name="no", layer="010", above="1e3")).rules
    assert (rule.name, rule.layer, rule.above) == ("no", 10, 1000)
    assert load(one_rule(name="1.10")).rules[0].name == "1.10"


def test_rules_can_share_fields_through_an_anchor(load):
    text = "rules:\n- &a {name: a, signal: svd.ratio, above: 4, action: flag}\n- {<<: *a, name: b}"
    assert str(load(text).rules[1]) == "b: flag when svd.ratio is above 4"


def test_the_hash_follows_the_meaning_and_not_the_spelling(load):
    text = one_rule()
    same = [
        f"# a comment\nmode: Monitor\ntimeout-seconds: 10.0\nversion: 1\n{text}",
        one_rule(above='"40.0"', action="FLAG", for_windows=1),
        text.replace("\n", "\r\n").encode("utf-8-sig"),
        text.encode("utf-16"),
    ]
    assert {load(other).hash for other in same} == {load(text).hash}
    changes = [{}, {"above": 41}, {"above": None, "below": 40}, {"layer": 0}, {"head": 0}]
    different = [*(one_rule(**change) for change in changes), f"on_unchecked: block\n{text}"]
    assert len({load(other).hash for other in different}) == len(different)


@pytest.mark.parametrize(
    ("place", "message"),
    [({"layer": 0}, "layer 0, but the watched layers are 3, 7"), ({"head": 1}, "rule or --heads")],
)
def test_an_unwatched_layer_or_head_is_refused(load, place, message):
    with pytest.raises(UserError, match=message):
        load(one_rule(**place)).prepare((3, 7), (0, 4), None)


@pytest.mark.parametrize(
    ("fields", "reading"),
    [
        ({"signal": "svd.ratio", "above": 0}, (50, 7, 4)),
        ({"signal": "svd.ratio", "above": 0, "layer": 3}, (20, 3, 4)),
        ({"signal": "svd.ratio", "above": 0, "head": 0}, (10, 3, 0)),
        ({"signal": "svd.ratio", "above": 50}, None),
        ({"signal": "svd.ratio", "below": 50}, None),
        ({"signal": "svd.ratio", "below": 11, "layer": 3, "head": 0}, (10, 3, 0)),
        ({"signal": "svd.trend", "below": 0}, (-0.9, 3, 4)),
        ({"signal": "svd.trend", "above": 0}, None),
        ({"signal": "lsh.mass", "above": 0}, (0.5, None, None)),
        ({"signal": "lsh.mass", "above": 0, "layer": 7}, (0.875, 7, None)),
        ({"signal": "fingerprint.entropy", "above": 0}, (0.3, None, None)),
        # Undefined values are neither above nor below.
        ({"signal": "svd.ratio", "above": -1e9, "layer": 7, "head": 0}, None),
        ({"signal": "svd.ratio", "below": 1e9, "layer": 7, "head": 0}, None),
        ({"signal": "svd.sigma1", "below": 1e9}, None),
        ({"signal": "fingerprint.drift", "below": 1e9}, None),
    ],
)
def test_what_a_rule_reads(fields, reading):
    signals = {
        "svd.ratio": [[10, 20], [nan, 50]],
        "svd.trend": [[0.5, -0.9], [0.1, nan]],
        "lsh.mass": [[0, 0.25], [0.75, 1]],
        "fingerprint.entropy": 0.3,
    }
    found = Rule(name="a", action="flag", **fields).breach(make_finding(1, signals))
    assert (found and found[:3]) == reading
