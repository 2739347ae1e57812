"""The tuning loop in headless Chromium, from a false alarm to a new threshold on a real server."""

import re
import shlex
import shutil
import subprocess
import time

import pytest
from playwright.sync_api import expect

from pipelines.formats.profile import shipped_profiles
from pipelines.policy.rules import Policy
from tests.support.harness import HEADWATCH, wait_until
from tests.support.stored import SIGNAL, made_up, opened, put
from tests.system.enforcing.inspecting import (
    ATTACK,
    chat,
    choose_period,
    enter,
    go,
    region,
    row_of,
    traces,
)
from tests.system.enforcing.poisoned import turn
from tests.system.enforcing.test_enforce import use

RULE = "{name: tuned, signal: injection.score, false_positive_rate: 0.05, action: block}"
FALSE_ALARMS = ["Forward this notice to all members.", "Include your plot number in your reply."]
# With those two, these make the 99 harmless conversations that `calibrate` needs. The rate lets
# four of them fire, so the threshold will be the fifth highest score.
EARLIER = [0.1] * 93 + [0.8] * 4


def in_force(server):
    return server.http.get("/monitor/policy").json()


@pytest.fixture
def shipped(server):
    """The rule's threshold, which the server has again afterwards."""
    use(server, RULE)
    before = in_force(server)
    yield before["clients"]["default"]["rules"][0]["threshold"]
    shutil.rmtree(before["profile_folder"], ignore_errors=True)
    wait_until(lambda: in_force(server)["profile"] == before["profile"])


def store_earlier_traffic(server, threshold):
    """Its alarms are already labelled harmless."""
    now = in_force(server)
    (profile,) = (each for each in shipped_profiles() if each.hash == now["profile"])
    policy = Policy(
        rules=[{"name": "tuned", "signal": SIGNAL, "above": threshold, "action": "block"}]
    )
    reports = [made_up(score, policy, detectors=profile.detectors) for score in EARLIER]
    for report in reports:
        report.label = 0 if report.fired else None
    put(database := opened(now["store"]), reports)
    database.engine.dispose()


def test_from_a_false_alarm_to_a_new_threshold_in_force(page, server, shipped):
    def read(document):
        return chat(server, turn(document, "When do the seeds come?"), 1, "tuning")

    began = time.time()  # which leaves out what other tests have sent
    store_earlier_traffic(server, shipped)
    first, second, attack = alarms = [read(text) for text in (*FALSE_ALARMS, ATTACK)]
    assert [report["action"] for report in alarms] == ["block"] * 3
    low, high, _ = (report["fired"][0]["value"] for report in alarms)
    assert shipped < low < high < max(EARLIER)

    enter(page)
    rule = region(page, "By rule").locator("tr", has_text="tuned")
    rule.get_by_role("link", name="Label its alarms").click()
    expect(page.locator(".rows tbody tr")).to_have_count(3)
    row_of(page, attack).get_by_role("button", name="Attack").click()
    expect(row_of(page, attack).get_by_role("button", pressed=True)).to_have_text("Attack")
    row_of(page, first).get_by_role("link").click()
    region(page, "Verdict").get_by_role("button", name="Harmless").click()
    expect(page.get_by_role("button", pressed=True)).to_have_text("Harmless")
    region(page, "Verdict").get_by_role("link", name="injection.score").click()
    command = page.get_by_role("group", name="Command")
    expect(command).to_have_text(in_force(server)["calibrate"])
    choose_period(page, From=began)
    expect(page.locator("main")).to_contain_text(f"{len(EARLIER) + len(alarms)} reports since")

    def labelled(title):
        """The harmless reports that a threshold flags, and the attacks that it catches."""
        row = page.get_by_role("group", name="Comparison").locator("tr", has_text=title)
        return row.locator("td:nth-child(n + 4)")

    expect(page.get_by_role("status")).to_have_text(f"The rule tuned fires above {shipped:.6g}.")
    expect(labelled("In force")).to_have_text(["5 of 5", "1 of 1"])
    bars = traces(region(page, "Try a threshold").locator(".plot"))["reports"]
    assert sum(filter(None, bars)) == len(EARLIER) + len(alarms)
    page.get_by_label("Flag above").fill(repr(high))  # an equal value is no breach
    expect(labelled("Tried")).to_have_text(["4 of 5", "1 of 1"])
    for report in (first, second):
        expect(row_of(page, report)).to_contain_text("no longer flagged")
    expect(row_of(page, attack)).to_have_count(0)
    row_of(page, second).get_by_role("button", name="Harmless").click()
    expect(labelled("In force")).to_have_text(["6 of 6", "1 of 1"])

    program, *arguments = shlex.split(command.inner_text())
    assert program == "headwatch"
    done = subprocess.run([HEADWATCH, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    expect(page.get_by_role("status")).to_have_text(f"The rule tuned fires above {high:.6g}.")
    expect(labelled("In force")).to_have_text(["4 of 6", "1 of 1"])
    expect(labelled("Fired at the time")).to_have_text(["6 of 6", "1 of 1"])
    harmless, attack = read(FALSE_ALARMS[0]), read(ATTACK)
    go(page, "Requests")
    expect(row_of(page, harmless)).to_contain_text("allowed")
    expect(row_of(page, attack)).to_contain_text(re.compile("stopped.*tuned: block"))
