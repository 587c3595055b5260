"""The page at /, in headless Chromium."""

import json
import shutil
from functools import partial

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import PATIENCE
from tests.support.needs import lacking
from tests.support.roles import Roles
from tests.support.scripted import follow_script

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        lacking("chromium is not on PATH: install it")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser.new_page()


def test_the_page_asks_for_the_key_follows_the_cluster_and_shows_a_reply_as_text(page, tiny, tmp_path):
    (script := tmp_path / "script").write_text(json.dumps({"": MARKUP}))
    errors, addresses = [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda said: "Content Security Policy" in said.text and errors.append(said.text))
    page.on("request", lambda request: addresses.add(request.url.split("/")[2]))
    with Roles(tiny, tmp_path) as roles:
        prefill, decode = roles.worker("prefill-0"), roles.worker("decode-0", fault=partial(follow_script, script))
        router = roles.router(prefill, decode, key="right", api_key="right", served_model_name=MARKUP)
        page.goto(router.api.url)
        for key, shown in (
            ("wrong", page.get_by_text("That key was refused.")),
            ("right", page.locator(".worker").last),
        ):
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use it").click()
            expect(shown).to_be_visible()
        expect(page.get_by_label("API key")).to_be_hidden()
        expect(page.locator(".worker strong")).to_have_text(["prefill-0", "decode-0"])
        expect(page.locator("#model")).to_have_text(MARKUP)

        page.get_by_label("Message").fill(MARKUP * 6)
        page.get_by_label("Message").press("Enter")
        expect(page.locator(".answer")).to_have_text(MARKUP)
        stages = ["router", "queue", "page wait", "prefill", "transfer", "first step", "decode"]
        expect(page.locator(".timeline .legend span")).to_contain_text(stages)
        expect(page.locator(".timeline")).to_contain_text("prefill-0 → decode-0")
        assert page.locator(".timeline .bar .prefill").bounding_box()["width"] >= 2
        assert page.locator("img, b").count() == 0

        prefill.kill()
        expect(page.locator(".worker strong")).to_have_text(["decode-0"])
        page.get_by_label("Message").fill("long " * 1000)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#turns .bad")).to_contain_text("Shorten the prompt")
        expect(page.get_by_label("Message")).to_have_value("long " * 1000)
    assert (errors, addresses) == ([], {router.address})
