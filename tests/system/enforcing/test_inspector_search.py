"""Finding requests among thousands, in headless Chromium on a real server."""

import pytest
from playwright.sync_api import expect

from tests.support.stored import seed
from tests.system.enforcing.inspecting import choose_period, enter, go, region, visit

COUNT, PAGE = 3000, 50


@pytest.fixture(scope="module")
def stored(server):
    """Oldest first. Only the store has them, as after a restart."""
    url = server.http.get("/monitor/policy").json()["store"]
    return seed(url, COUNT, seconds=20 * 3600, clients=("north", "south"))


def expect_rows(page, reports):
    expect(page.locator(".rows a.name")).to_have_text([each.subject.id for each in reports])


def test_one_request_is_found_among_thousands_by_each_id(page, stored):
    enter(page)
    go(page, "Requests")
    page.get_by_label("Action").select_option("block")  # which hides nothing from a search
    find = page.get_by_label("Find")
    for name, report in {"id": stored[3], "trace_id": stored[1500], "request": stored[50]}.items():
        find.fill(f" {getattr(report.subject, name)} ")
        find.press("Enter")
        expect_rows(page, [report])
    page.locator(".rows a.name").click()
    expect(region(page, "Verdict")).to_contain_text("flagged by injection")
    expect(region(page, "Verdict")).to_contain_text(report.subject.trace_id)
    page.go_back()
    expect_rows(page, [report])
    find.fill(report.subject.id[:-1])
    find.press("Enter")
    expect(page.locator("main")).to_contain_text("No stored report has this")


def test_the_overview_leads_to_a_clients_requests_in_pages_and_by_period(page, stored):
    own = [each for each in reversed(stored) if each.subject.client == "north"]
    enter(page)
    counts = region(page, "By client").locator("tr", has_text="north")
    unchecked = sum(each.status == "unchecked" for each in own)
    expect(counts.locator("td").nth(2)).to_have_text(f"{100 - 100 * unchecked / len(own):.1f}%")
    counts.get_by_role("link", name=f"{len(own):,}", exact=True).click()
    expect_rows(page, own[:PAGE])
    for link, number in (("Older", 1), ("Older", 2), ("Newer", 1), ("Newest", 0)):
        page.get_by_role("link", name=link).click()
        expect_rows(page, own[PAGE * number :][:PAGE])

    since, until = (int(own[place].subject.created) for place in (1020, 1000))
    choose_period(page, From=since, To=until)
    expect_rows(page, own[1001:1021])
    expect(page.get_by_role("link", name="Older")).to_have_count(0)


def test_a_bar_of_the_overview_leads_to_the_requests_that_it_counts(page, stored):
    enter(page)
    visit(page, "overview", client="south")
    expect(region(page, "By client").locator("tbody tr")).to_have_count(1)
    plot = page.get_by_role("img", name="All sequences over time")
    plot.locator(".point").nth(20).click(force=True)  # Plotly lays its own pane over the bars
    expect(page.get_by_role("heading", level=1)).to_have_text("Requests")
    query = page.evaluate("Object.fromEntries(new URLSearchParams(location.hash.split('?')[1]))")
    since, until = int(query["since"]), int(query["until"])
    within = [each for each in reversed(stored) if since <= each.subject.created < until]
    assert 0 < len(within) < PAGE
    expect_rows(page, [each for each in within if each.subject.client == "south"])
