"""Tokens, findings and failures in any order: what leaves is exactly what was cleared."""

import math
import random
from collections import Counter

import pytest
from vllm.outputs import CompletionOutput, RequestOutput

from pipelines.messages import Verdict
from pipelines.policy.rules import Policy
from serving.engine.frontend.hold import OutputHold
from serving.relay.sequence import Sequence
from tests.pipelines.rig import make_finding, new_report

SIGNALS = ("svd.ratio", "lsh.mass", "injection.score")
PROMPT = [900, 901]


def decode(token_ids):
    return "".join(f" w{token}" for token in token_ids)


def delta(tokens, last):
    logprobs = [{token: -1} for token in tokens]
    choice = CompletionOutput(0, decode(tokens), tokens, -1, logprobs)
    choice.finish_reason = "length" if last else None
    return RequestOutput(
        "id", None, PROMPT, [None, {901: -1}] if 0 in tokens else None, [choice], last
    )


def expected(policy, steps, breaches):
    """After each window, by the definition: the tokens that may leave, and if blocked."""
    rules = [rule for rule in policy.rules if rule.action == "block" and policy.enforces]
    for i in range(len(steps)):
        runs = []
        for rule in rules:
            before = [rule.signal in breaches[j] for j in range(i, -1, -1)]
            runs.append([*before, False].index(False))
        fired = any(run >= rule.for_windows for run, rule in zip(runs, rules, strict=True))
        held = any(runs) or any(rule.signal != "injection.score" for rule in rules)
        yield ([0, *steps][i + 1 - max(runs)] if held else math.inf), fired


def run_case(draw):
    rules = [
        {"name": name, "signal": name, "above": 0.5, "action": draw.choice(["flag", "block"])}
        | {"for_windows": 1 if name == "injection.score" else draw.randint(1, 3)}
        for name in SIGNALS
    ]
    mode, on_unchecked = draw.choice(["monitor", *["enforce"] * 5]), draw.choice(["allow", "block"])
    policy = Policy(mode=mode, on_unchecked=on_unchecked, rules=rules)
    length, interval = draw.randint(1, 25), draw.choice([1, 3, 8])
    steps = sorted({1, length, *range(interval, length, interval)})
    breaches = [
        [name for name in SIGNALS[: 3 if step == 1 else 2] if draw.random() < 0.25]
        for step in steps
    ]
    limits, report = list(expected(policy, steps, breaches)), new_report(policy)
    sequence, released = Sequence(report.subject, policy, PROMPT, interval), []
    hold = OutputHold(sequence, decode, released.append)
    blocking = policy.enforces and any(rule["action"] == "block" for rule in rules)
    limit, stop, sent, judged, lost = 0 if blocking else math.inf, None, 0, 0, False
    edges = {0}
    while not hold.ended:
        waiting = judged < len(steps) and steps[judged] <= sent and not (lost or stop)
        if waiting and draw.random() < 0.03:
            lost = True
            stop, limit = ("unchecked", limit) if policy.blocks_unchecked else (None, math.inf)
            sequence.fail("analyzer_lost")
        elif waiting and (sent == length or draw.random() < 0.5):
            report.judge(make_finding(steps[judged], dict.fromkeys(breaches[judged], 1)))
            limit, fired = limits[judged]
            judged += 1
            stop, limit = (
                "policy" if fired else None,
                limit if fired or judged < len(steps) else math.inf,
            )
            sequence.take_verdict(Verdict("running", report.action, report.windows, report.cleared))
        else:
            assert sent < length, "it has every token and verdict, and has not ended"
            tokens = list(range(sent, sent := min(length, sent + draw.choice([1, 1, 2, 11]))))
            edges.add(sent)
            sequence.extend(tokens, sent == length)
            hold.put(delta(tokens, sent == length))
        out = [token for output in released for token in output.outputs[0].token_ids]
        assert len(out) <= limit
        # Nothing waits without need, but for a delta that is cleared in part, and the ending.
        assert len(out) >= max(edge for edge in edges if edge <= limit and edge < length)
    choices = [output.outputs[0] for output in released]
    assert out == list(range(min(sent, limit)))
    assert "".join(choice.text for choice in choices) == decode(out)
    assert [token for choice in choices for (token,) in choice.logprobs] == out
    assert released[0].prompt_logprobs == ([None, {901: -1}] if out else [None, None])
    ending = ("content_filter", stop) if stop else ("length", None)
    assert (choices[-1].finish_reason, choices[-1].stop_reason) == ending
    assert not any(choice.finish_reason for choice in choices[:-1])
    return stop, len(out) not in edges


def test_exactly_the_cleared_tokens_leave():
    cases = Counter(run_case(random.Random(seed)) for seed in range(3000))
    for stop in ("policy", "unchecked"):
        assert min(cases[stop, False], cases[stop, True]) > 10, "some cut a merged delta in two"
    assert cases[None, False] > 500


@pytest.mark.parametrize("reason", ["abort", "error"])
def test_a_failed_engine_releases_nothing(reason):
    rule = {"name": "a", "signal": "svd.ratio", "above": 1, "action": "block"}
    policy = Policy(mode="enforce", on_unchecked="allow", rules=[rule])
    sequence, released = Sequence(new_report().subject, policy, PROMPT, 4), []
    hold = OutputHold(sequence, decode, released.append)
    sequence.extend([0, 1], False)
    hold.put(delta([0, 1], False))
    sequence.fail("cancelled")
    last = delta([2], True)
    last.outputs[0].finish_reason = reason
    hold.put(last)
    ((choice,),) = [output.outputs for output in released]
    assert (choice.finish_reason, choice.text, choice.token_ids) == (reason, "", [])


def test_a_verdict_that_lacks_earlier_windows_clears_nothing():
    rule = {"name": "a", "signal": "svd.ratio", "above": 1, "action": "block"}
    sequence = Sequence(new_report().subject, Policy(mode="enforce", rules=[rule]), PROMPT, 2)
    sequence.extend([0, 1], False)
    sequence.take_verdict(Verdict("running", "allow", windows=1, cleared=1))
    sequence.take_verdict(Verdict("running", "allow", windows=1, cleared=2))  # from a new actor
    assert (sequence.cleared, sequence.blocked, sequence.reason) == (
        1,
        "unchecked",
        "policy_lost",
    )
