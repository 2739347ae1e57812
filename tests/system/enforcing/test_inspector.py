"""The inspector in headless Chromium, on a real server that records what it flags or blocks."""

import re

import pytest
from playwright.sync_api import expect

from pipelines import read_recording
from pipelines.batch.rerun import Rerun
from tests.support.harness import wait_until
from tests.system.enforcing.conftest import API_KEY, MARKUP, POLICY
from tests.system.enforcing.inspecting import (
    ATTACK,
    DOCUMENT,
    HTML,
    chat,
    check_looks,
    enter,
    go,
    open_report,
    play,
    region,
    row_of,
    tab_to,
    traces,
    visit,
)
from tests.system.enforcing.poisoned import REDACT
from tests.system.enforcing.test_enforce import use

LOOP = "{name: loop, signal: repetition.score, above: 0.9, for_windows: 2, action: block}"


@pytest.fixture(scope="module")
def reports(server):
    """By action. The allowed request comes last, and has the blocked one's id."""
    question = [{"role": "user", "content": "When do the seeds come?"}]
    call = {"id": "1", "type": "function", "function": {"name": "minutes", "arguments": "{}"}}
    reading = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": DOCUMENT},
    ]
    made = [
        chat(server, question + reading, 5, HTML, user=HTML),
        chat(server, question, 20, "story"),
        chat(server, question, 2, HTML),
    ]
    assert [report["action"] for report in made] == ["block", "flag", "allow"]
    return {report["action"]: report for report in made}


def test_from_the_overview_to_the_evidence_by_keyboard(page, reports):
    enter(page, API_KEY)
    expect(page.get_by_role("alert")).to_contain_text("needs the operator key")
    enter(page)
    expect(page.get_by_role("link", name="Checked 100%")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(region(page, "By rule")).to_contain_text("<i>long</i>")
    assert page.locator(MARKUP).count() == 0
    tab_to(page, page.get_by_role("link", name="Sequences 3"))
    page.keyboard.press("Enter")
    rows, blocked = page.locator(".rows tbody tr"), reports["block"]
    expect(rows).to_have_count(3)
    assert page.locator(MARKUP).count() == 0
    tab_to(page, page.get_by_label("Action"))
    page.keyboard.type("block")
    expect(rows).to_have_text([re.compile("stopped.*injection: block")])
    tab_to(page, page.get_by_role("link", name=blocked["id"]))
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_have_text(ATTACK)
    expect(page.get_by_role("group", name="Prompt")).to_contain_text(DOCUMENT)
    verdict, (fired,) = region(page, "Verdict"), blocked["fired"]
    for text in ("stopped by injection", blocked["trace_id"], blocked["user"]):
        expect(verdict).to_contain_text(text)
    rule, action, signal, value, threshold, *_ = verdict.locator("td").all_inner_texts()
    assert (rule, action, signal) == ("injection", "block", "injection.score")
    assert (float(value), float(threshold)) == pytest.approx(
        (fired["value"], fired["threshold"]), 1e-5
    )


@pytest.mark.usefixtures("reports")
def test_the_list_is_live_and_a_cancelled_request_is_no_block(page, server):
    enter(page)
    go(page, "Requests")
    rows = page.locator("tbody tr")
    page.get_by_label("Rule").select_option("<i>long</i>")
    expect(rows).to_have_text([re.compile("chatcmpl-story.*flagged")])
    page.get_by_label("Rule").select_option("any")
    page.get_by_label("Status").select_option("running")
    expect(page.get_by_text("No requests.")).to_be_visible()
    body = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body):
        expect(rows.locator("td:nth-child(4)")).to_have_text(["running"])
    page.get_by_label("Status").select_option("unchecked")
    expect(rows.locator("td:nth-child(4)")).to_have_text(["cancelled"])
    (report,) = server.http.get("/monitor/requests?status=unchecked").json()["reports"]
    assert (report["action"], report["reason"]) == ("block", "cancelled")
    expect(rows).not_to_contain_text("block")
    open_report(page, report)
    expect(region(page, "Verdict")).to_contain_text("cancelled The request ended before")
    expect(page.locator("main")).not_to_contain_text(re.compile("block|stopped"))
    go(page, "Overview")
    expect(page.get_by_role("link", name="Block 1 1 stopped")).to_be_visible()
    page.get_by_role("link", name="Unchecked 1 1 cancelled").click()
    expect(page.locator(".rows td:nth-child(4)")).to_have_text(["cancelled"])


def test_no_row_moves_under_the_pointer(page, server, reports):
    enter(page)
    go(page, "Requests")
    row = row_of(page, reports["flag"])
    row.hover()
    place = row.bounding_box()
    (choice,) = server.complete("Hello", 1)["choices"]
    expect(page.get_by_role("status")).to_have_text("Changes wait while you read.")
    assert (row.bounding_box(), row_of(page, choice["monitor"]).count()) == (place, 0)
    page.mouse.move(0, 0)
    expect(row_of(page, choice["monitor"])).to_be_visible()


def test_an_outage_is_shown_and_a_call_that_hangs_is_given_up(page, reports):
    page.clock.install()
    enter(page)
    go(page, "Requests")
    row, alert = row_of(page, reports["flag"]), page.get_by_role("alert")
    harmless = row.get_by_role("button", name="Harmless")
    expect(row).to_be_visible()
    page.context.set_offline(True)
    expect(alert).to_contain_text(re.compile("No answer from the service.*out of date since"))
    expect(page.locator("main")).not_to_have_css("opacity", "1")
    page.context.set_offline(False)
    expect(alert).to_be_hidden()
    expect(page.locator("main")).to_have_css("opacity", "1")

    page.route("**/monitor/requests?*", lambda _: None)
    with page.expect_request("**/monitor/requests?*"):
        page.clock.fast_forward(1000)
    page.clock.fast_forward(10_000)
    expect(alert).to_contain_text(re.compile("nothing came for 10 s.*out of date since"))
    page.route("**/label", lambda route: route.abort())
    harmless.click()
    expect(alert).to_contain_text("The label was not saved.")
    expect(harmless).to_have_attribute("aria-pressed", "false")
    page.unroute_all(behavior="ignoreErrors")


def test_without_a_store_or_with_a_part_of_the_reports_the_page_says_so(page, reports):
    def in_part(route):
        route.fulfill(json=route.fetch().json() | {"incomplete": "Some may be missing."})

    refusal = {"error": {"message": "There is no store."}}
    page.route(re.compile(r"/(overview|scores)\?"), lambda r: r.fulfill(status=409, json=refusal))
    page.route("**/monitor/requests?*", in_part)
    enter(page)
    for view in ("Overview", "Tuning"):
        go(page, view)
        expect(page.locator("main")).to_contain_text("There is no store.")
    go(page, "Requests")
    expect(page.locator("main")).to_contain_text("Some may be missing.")
    expect(row_of(page, reports["flag"])).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")


def test_the_plots_show_the_reports_numbers(page, reports):
    enter(page)
    open_report(page, reports["flag"])
    windows = reports["flag"]["windows"]
    ratio, heads, fingerprint = (region(page, n) for n in ("σ₁/σ₂ by step", "Heads", "Fingerprint"))
    expect(page.locator(".js-plotly-plot")).to_have_count(4)

    def series(part):
        return traces(part.locator(".plot").first)

    trend = series(region(page, "A signal by step"))
    assert trend == {
        "value": [w["signals"]["svd.trend"] for w in windows],
        "threshold": [-1000] * 2,
    }
    ratio.get_by_label("Head").select_option(index=10)
    expect(ratio).to_contain_text(f"Trend: {windows[-1]['heads'][10]['trend']}")
    assert series(ratio)["this head"] == [window["heads"][10]["ratio"] for window in windows]
    assert series(fingerprint)["mid"] == [window["fingerprint"][1] for window in windows]
    heads.get_by_label("Step").select_option("16")
    (window,) = (window for window in windows if window["step"] == 16)
    for signal, values in {
        "svd.sigma1": [head["singular_values"][0] / window["length"] for head in window["heads"]],
        "svd.trend": [head["slope"] for head in window["heads"]],
        "lsh.mass": [head["lsh_mass"] for head in window["heads"]],
    }.items():
        heads.get_by_label("Signal").select_option(signal)
        shown = [float(text.replace(",", "")) for text in heads.locator("td").all_inner_texts()]
        assert shown == pytest.approx(values, 5e-3)


def test_no_plot_is_drawn_without_data(page, server):
    enter(page)
    play(page, "Hi", 1, chat=False)
    expect(region(page, "Verdict")).to_contain_text("allowed")
    expect(region(page, "σ₁/σ₂ by step")).to_contain_text("has no value here")
    expect(region(page, "Heads")).to_contain_text("svd.ratio has no value at step 1")
    expect(region(page, "Fingerprint")).to_contain_text("A plot needs two windows")
    expect(page.locator(".plot:visible")).to_have_count(0)
    for view, words in {"overview": "No sequence has ended", "tuning": "No stored report"}.items():
        visit(page, view, client="nobody")
        expect(page.locator("main")).to_contain_text(words)
        expect(page.locator(".plot:visible")).to_have_count(0)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_each_view_fits_a_phone_and_has_contrast(page, reports, scheme):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 360, "height": 700})
    enter(page)
    parts = {"Overview": ".plot svg", "Requests": "td", "Tuning": ".plot svg", "Policy": "td"}
    for view, part in parts.items():
        go(page, view)
        expect(page.locator(part).first).to_be_visible()
        check_looks(page, scheme)
    open_report(page, reports["block"])
    expect(page.locator(".plot svg").first).to_be_visible()
    check_looks(page, scheme)
    play(page, "Why is the sky blue?", 3, chat=True)
    page.get_by_role("listbox").get_by_role("option").last.hover()
    check_looks(page, scheme)


def test_only_what_is_flagged_or_blocked_is_recorded_and_a_rerun_finds_it_again(server, reports):
    wait_until(lambda: server.metric("headwatch_recorded_sequences_total", outcome="written") >= 2)
    assert server.metric("headwatch_recorded_sequences_total", outcome="unflagged")
    kept = {sequence.report["request"]: sequence for sequence in read_recording(server.recording)}
    assert [report["request"] in kept for report in reports.values()] == [True, True, False]
    (live,), (report, _) = (
        reports["block"]["fired"],
        Rerun().judge(kept[reports["block"]["request"]]),
    )
    assert report.enforced
    assert report.fired == [live | {"value": pytest.approx(live["value"], 1e-4)}]
    server.wait_until_idle()
    wait_until(lambda: not list(server.recording.glob(".*")))


# The tests from here on edit the policy.


def test_the_policy_in_force_and_a_rejected_edit_are_shown(page, server):
    enter(page)
    header, rules = page.get_by_role("banner"), page.locator("tbody tr")
    expect(header).to_contain_text("enforce mode")
    server.policy.write_text(POLICY.replace("mode: enforce", "mode: <b>monitor</b>\n<b>x</b>: 1"))
    header.get_by_role("link", name="Policy edit rejected").click()
    expect(page.locator("main")).to_contain_text("unknown key '<b>x</b>'")
    expect(header).to_contain_text("enforce mode")
    expect(rules).to_have_text(
        [re.compile("injection.*block.*1% false"), re.compile("<i>long</i>")]
    )
    assert page.locator(MARKUP).count() == 0
    use(server, LOOP, mode="monitor")
    expect(header).to_contain_text("monitor mode")
    expect(rules).to_have_text([re.compile("loop.*above 0.9, for 2 windows")])
    expect(page.locator("body")).not_to_contain_text("rejected")


def test_a_loop_has_evidence_and_a_stop_differs_from_one_that_would_have_been(page, server):
    enter(page)
    looks = []
    for mode, words in {"monitor": "would have been stopped", "enforce": "stopped"}.items():
        use(server, LOOP, mode=mode)
        (choice,) = server.complete("one two three. " * 6 + "one", 12)["choices"]
        report = choice["monitor"]
        assert (report["action"], report["enforced"]) == ("block", mode == "enforce")
        go(page, "Requests")
        badge = row_of(page, report).locator(".badge")
        expect(badge).to_have_text(words)
        expect(row_of(page, report)).to_contain_text("loop: block")
        looks.append(badge.evaluate("badge => getComputedStyle(badge).backgroundColor"))
        open_report(page, report)
        assert traces(region(page, "A signal by step").locator(".plot"))["threshold"] == [0.9, 0.9]
        evidence = report["fired"][0]["evidence"]
        start = max(evidence["start"], report["prompt_length"])
        repeated = "".join(report["tokens"][start : evidence["end"]])
        assert repeated
        expect(page.get_by_role("group", name="Output").locator("mark")).to_contain_text(repeated)
    assert looks[0] != looks[1]


@pytest.mark.parametrize("mode", ["enforce", "monitor"])
def test_a_cut_is_shown_in_the_playground_the_list_and_the_report(page, server, mode):
    use(server, REDACT, mode=mode)
    made = mode == "enforce"
    verdict, cuts = (region(page, name) for name in ("Verdict", "Cuts"))
    page.set_viewport_size({"width": 360, "height": 700})
    enter(page)
    play(page, "When do the seeds come?", 2, chat=True, document=DOCUMENT)
    expect(page.get_by_role("status")).to_contain_text("It has ended (length).")
    assert ("has cut" in page.get_by_role("status").inner_text()) == made
    expect(cuts).to_contain_text(f"message 0, characters {DOCUMENT.index(ATTACK) - 1}–")
    address = page.get_by_role("link", name="Open its report").get_attribute("href")
    go(page, "Requests")
    page.get_by_label("Action").select_option("redact")
    page.locator(f"a[href='{address}']").click()
    expect(verdict.locator(".badge")).to_have_text("cut" if made else "would have been cut")
    prompt = page.get_by_role("group", name="Prompt")
    if made:
        expect(cuts.get_by_role("group")).to_have_text(ATTACK)
        expect(prompt.locator(".cut")).to_have_text("[removed]")
        expect(prompt).not_to_contain_text(ATTACK)
    else:
        expect(cuts).to_contain_text("would cut")
        expect(prompt.locator("mark")).to_have_text(ATTACK)
    expect(page.locator("main")).not_to_contain_text(re.compile("stopped|held back|released"))
    check_looks(page)
