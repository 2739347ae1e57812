import pytest

from pipelines.batch.summary import Summary


@pytest.mark.parametrize(
    ("action", "recorded_reason", "reason", "note"),
    [
        ("block", None, "cancelled", "stopped when recorded"),
        ("redact", None, "cancelled", "stopped when recorded"),  # the pass over the uncut prompt
        ("redact", "cancelled", "cancelled", "cancelled"),
        ("redact", "timeout", "timeout", "timeout"),
    ],
)
def test_a_cut_prompt_that_was_answered_is_not_called_stopped(
    action, recorded_reason, reason, note
):
    now = {"action": "allow", "reason": reason, "rules": [], "profile": None}
    then = now | {"action": action, "reason": recorded_reason, "enforced": True}
    (summary := Summary()).add(now | {f"recorded_{name}": value for name, value in then.items()})
    assert f"Unchecked ({note})" in [*summary.lines()][-1]
