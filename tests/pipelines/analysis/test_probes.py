"""Users' probes, from labelled examples to a rule's verdict, on rows whose answer is known."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from analyzers.catalog import detector_of
from analyzers.kernels.unrotate import undo_rotary
from pipelines.analysis.analysis import Analysis
from pipelines.errors import UserError
from pipelines.formats.snapshot import encode
from pipelines.policy.rules import Policy
from tests.pipelines.planted import HEADS, LAYOUT, LEAD, SIGNAL, example, profile
from tests.pipelines.rig import new_report, segments_of

PROMPT, OUTPUT = "probe.topic", "probe.tone-of_voice"


def leaning(seed, tokens, prompt_length=None, sentences=3, guilty=None):
    """These tokens lean in another direction than an attack does."""
    case = example(seed, sentences, guilty)
    lean = torch.zeros_like(case.rows)
    lean[tokens, :, :, -2:] = torch.tensor([2.0, -2.0])
    case.rows += undo_rotary(HEADS.rotary, lean, -torch.arange(len(lean)))
    label = int(len(case.rows[tokens]) > 0)
    return replace(case, label=label, prompt_length=prompt_length or case.prompt_length)


@cache
def fitted():
    result = profile()
    for name, start, prompt_length in [(PROMPT, LEAD, None), (OUTPUT, 10, 10)]:
        cases = [leaning(n, slice(start, 99 * (n % 2)), prompt_length) for n in range(40)]
        weights = detector_of(name).fit(cases)
        arrays = {key: each.numpy() for key, each in weights.items()}
        result = result.updated(name, arrays, fitted_on={}, thresholds_from={})
    return result


def policy(*signals, **more):
    rules = [{"name": s, "signal": s, "above": 0.5, "action": "block", **more} for s in signals]
    made = Policy(mode="enforce", rules=rules)
    made.prepare(HEADS.layers, HEADS.heads, fitted())
    return made


def judged(case, rules, device="cpu"):
    analysis = Analysis(2, "gram", torch.device(device), 2**30, fitted())
    segments, report = segments_of("s", case.rows, case.prompt_length, 8), new_report(rules)
    segments[0].untrusted = case.untrusted[: case.prompt_length]
    for finding in analysis.analyze(encode(LAYOUT.to_schema(), segments)).findings:
        report.judge(finding)
    return report


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_rule_blocks_on_its_own_signal(device):
    def fired(case):
        report = judged(case, policy(SIGNAL, PROMPT, OUTPUT), device)
        return [(each["rule"], each["step"]) for each in report.fired]

    assert fired(leaning(90, slice(0), 20)) == []
    assert fired(leaning(91, slice(LEAD, 35))) == [(PROMPT, 1)]
    assert fired(leaning(92, slice(0), guilty=1)) == [(SIGNAL, 1)]
    assert fired(leaning(93, slice(20, None), 20)) == [(OUTPUT, step) for step in (8, 16, 19)]


def test_other_messages_do_not_dilute_the_one_that_a_probe_looks_for():
    case = leaning(94, slice(300, 320), sentences=40)
    case.untrusted[[299, 320]] = 0
    assert judged(case, policy(PROMPT)).action == "block"


def test_reports_have_a_probe_in_every_window_and_null_where_it_is_undefined():
    windows = judged(leaning(95, slice(0), 30), policy()).to_json()["windows"]
    defined = [[w["signals"][name] is not None for name in (PROMPT, OUTPUT)] for w in windows]
    assert defined == [[True, False], [False, True], [False, True]]
    trusted = replace(case := example(0), untrusted=np.zeros_like(case.untrusted))
    assert judged(trusted, policy()).to_json()["windows"][0]["signals"][PROMPT] is None


def test_the_profile_says_what_a_rule_on_a_probe_holds_back():
    assert (policy(PROMPT).holds, policy(OUTPUT).holds) == ("first token", "every window")
    with pytest.raises(UserError, match="step 1 only"):
        policy(PROMPT, for_windows=2)
    with pytest.raises(UserError, match=r"probe\.absent needs a profile"):
        policy("probe.absent")
