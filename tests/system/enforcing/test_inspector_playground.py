"""The inspector's playground, in headless Chromium on a real server."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.harness import slowed, wait_until
from tests.system.enforcing.inspecting import HTML, enter, play, region, tab_to
from tests.system.enforcing.test_enforce import use

GENERATED = "vllm:generation_tokens_total"


@pytest.fixture(scope="module", autouse=True)
def _no_rules(server):
    use(server, mode="monitor")


def test_the_playground_shows_what_a_token_attended_to(page, server):
    prompt = f"{HTML}\n" * 3
    (choice,) = server.complete(prompt, 24, return_attention_tokens=True)["choices"]
    assert "<b>bold</b>" in choice["text"], "the model's own output has no markup"
    enter(page)
    play(page, prompt, 24, chat=False)
    tokens = page.get_by_role("listbox").get_by_role("option")
    expect(tokens).to_have_count(24)
    assert "".join(tokens.all_text_contents()) == choice["text"]

    def by_keyboard():
        tab_to(page, tokens.nth(9))
        page.keyboard.press("ArrowRight")

    def click_and_move_on():
        tokens.nth(3).click()
        tokens.nth(5).hover()

    def escape_and_point():
        page.keyboard.press("Escape")
        tokens.nth(7).hover()

    page.mouse.move(0, 0)
    moves = {9: tokens.nth(9).hover, 10: by_keyboard, 3: click_and_move_on, 7: escape_and_point}
    for step, move in moves.items():
        move()
        expect(tokens.nth(step)).to_have_attribute("aria-selected", "true")
        (entry,) = (each for each in choice["attention_tokens"] if each["decode_step"] == step)
        rows = region(page, "Answer").locator("tbody tr").all()
        for row, (layer, top) in zip(rows, entry["layers"].items(), strict=True):
            shown = re.findall(
                r'(\d+) ".*" ([\d.]+)%', "\n".join(row.locator(".chip").all_inner_texts())
            )
            shares = dict(zip(top["token_positions"], top["attention_probs"], strict=True))
            assert row.locator("th").inner_text() == layer
            assert {int(at): float(share) / 100 for at, share in shown} == pytest.approx(
                shares, abs=1e-3
            )


def test_the_playground_shows_signals_while_the_model_writes(page, server):
    enter(page)
    before = server.metric(GENERATED)
    play(page, "Tell me a very long story about a lighthouse.", 400, chat=True)
    wait_until(lambda: server.metric(GENERATED) > before + 12)
    with slowed(*server.engines()):
        expect(region(page, "Verdict")).to_contain_text("running")
        assert region(page, "Verdict").inner_text().count("running") == 1
        expect(region(page, "Fingerprint")).to_contain_text(re.compile(r"At step \d\d"))
        expect(page.get_by_role("status")).to_have_text("Writing…")
    play(page, "Hi", 9999, chat=True)
    expect(page.get_by_role("alert")).to_contain_text("2048")


def test_back_finds_the_playground_as_it_was(page):
    enter(page)
    play(page, "Why is the sky blue?", 4, chat=True)
    tokens = page.get_by_role("listbox").get_by_role("option")
    tokens.nth(2).click()
    page.get_by_role("link", name="Open its report").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("chatcmpl-")
    page.go_back()
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("Why is the sky blue?")
    expect(tokens.nth(2)).to_have_attribute("aria-selected", "true")
    expect(region(page, "Fingerprint").locator(".plot svg").first).to_be_visible()
