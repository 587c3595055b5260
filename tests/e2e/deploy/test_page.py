"""The page at /, in headless Chromium."""

import json
import shutil
from functools import partial
from itertools import count

import pytest
from playwright.sync_api import expect, sync_playwright

from baton.engine.runner.runner import Runner
from tests.support.api import PATIENCE
from tests.support.needs import lacking
from tests.support.roles import Roles, free_port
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
        expect(page.get_by_role("status")).to_have_text("This server needs an API key.")
        expect(page.get_by_label("API key")).to_be_focused()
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
        expect(page.locator(".timeline")).to_contain_text(
            "prefill-0 computed the prompt, and handed its KV to decode-0"
        )
        expect(page.locator(".timeline")).to_contain_text("First token after")
        assert page.locator(".timeline .bar .prefill").bounding_box()["width"] >= 2
        assert page.locator("img, b").count() == 0

        prefill.kill()
        expect(page.locator(".worker strong")).to_have_text(["decode-0"])
        expect(page.locator(".absent .line")).to_have_text("prefill-0lost")
        page.get_by_label("Message").fill("long " * 1000)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#turns .bad")).to_contain_text("Shorten the prompt")
        expect(page.get_by_label("Message")).to_have_value("long " * 1000)

        page.get_by_role("button", name="Change key").click()
        router.kill()
        expect(page.get_by_role("status")).to_contain_text("The server does not answer")
    assert (errors, addresses) == ([], {router.address})


STORY = "Once upon a time.\n" * 30
STEPS_BEFORE_A_HOLD = 480


def tell_most_of(script, hold):
    """The worker holds its own steps before the story ends, so that a slow browser cannot miss its chance."""
    follow_script(script)
    launch, steps = Runner.launch, count()

    def counted(*arguments):
        if next(steps) == STEPS_BEFORE_A_HOLD:
            hold.touch()
        launch(*arguments)

    Runner.launch = counted


@pytest.fixture
def story(page, tiny, tmp_path):
    """Two decode workers that tell most of a long story, and the page open on them."""
    (script := tmp_path / "script").write_text(json.dumps({"": STORY}))
    with Roles(tiny, tmp_path) as roles:
        roles.decoders = {
            name: roles.worker(name, fault=partial(tell_most_of, script, tmp_path / f"{name}.hold"))
            for name in ("decode-0", "decode-1")
        }
        page.goto(roles.router(*roles.decoders.values()).api.url)
        yield roles


def ask(page, text="A story"):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_reply_that_moves_says_so_and_its_timeline_is_drawn_once_and_outlives_a_reload(page, story):
    ask(page)
    expect(page.locator(".answer")).to_contain_text(STORY[:400])
    expect(page.locator("#progress")).to_contain_text("First token after")
    assert page.locator("[role=log] .timeline, [role=log] #progress").count() == 0
    lost = page.locator(".worker", has_text="Generating").locator("strong").inner_text()
    story.decoders[lost].kill()
    for _ in range(2):
        expect(page.locator(".move")).to_contain_text(f"{lost} was lost")
        expect(page.locator(".timeline")).to_contain_text(f"{lost} computed the prompt itself")
        assert (
            page.locator(".bar .moved").count() == 1 and page.locator(".answer").text_content().strip() == STORY.strip()
        )
        page.reload()


def test_on_a_phone_new_text_stays_in_view_and_stop_stays_put(page, story):
    page.set_viewport_size({"width": 375, "height": 600})
    page.reload()
    stop = page.get_by_role("button", name="Stop")
    place = stop.bounding_box()
    page.get_by_label("Message").fill("A story")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".answer")).to_contain_text(STORY[:400])
    answer, progress = page.locator(".answer").bounding_box(), page.locator("#progress").bounding_box()
    assert answer["y"] < place["y"] - 350 and answer["y"] + answer["height"] <= progress["y"]
    assert stop.bounding_box() == place and page.locator(".asked").count() == 1
    expect(page.locator(".worker").first).to_be_in_viewport()
    stop.click()
    expect(page.get_by_text("You stopped this reply.")).to_be_in_viewport()
    expect(page.get_by_label("Message")).to_be_focused()


def test_the_box_grows_takes_no_blank_message_and_stays_empty_after_new_chat(page, story):
    box = page.get_by_label("Message")
    expect(box).to_be_focused()
    height = box.bounding_box()["height"]
    ask(page, " \n\n\n ")
    assert box.bounding_box()["height"] > 2 * height and page.locator(".asked").count() == 0
    for worker in story.decoders.values():
        worker.hold_steps()
    ask(page)
    expect(page.locator("#progress")).to_have_text("Waiting for the first token…")
    page.get_by_role("button", name="New chat").click()
    with page.expect_response("**/cluster"):
        pass
    assert (box.input_value(), page.locator(".asked").count()) == ("", 0)


def test_a_chat_that_fills_the_context_offers_a_new_one(page, story):
    ask(page, "x" * 800)
    page.get_by_role("button", name="Start a new chat").click()
    expect(page.locator(".asked")).to_have_count(0)


def test_a_cluster_that_has_lost_its_workers_is_not_said_to_be_starting(page, story):
    for worker in story.decoders.values():
        worker.kill()
    expect(page.get_by_role("status")).to_contain_text("No worker can generate just now")


def test_a_selection_outlasts_a_refresh_and_each_colour_is_explained_and_has_one_meaning(page, story):
    page.locator(".worker strong").first.select_text()
    for _ in range(3):
        with page.expect_response("**/cluster"):
            pass
    assert page.evaluate("getSelection().toString()") == "decode-0"
    swatches = page.locator("#stages i, .worker:first-child .legend i")
    colours = swatches.evaluate_all("all => all.map(each => getComputedStyle(each).backgroundColor)")
    assert len(set(colours)) == len(colours) == 11
    expect(page.locator(".worker .legend").first).to_contain_text("pages")


def test_a_worker_that_is_starting_has_its_name(page, tiny, tmp_path):
    with Roles(tiny, tmp_path) as roles:
        page.goto(roles.router(f"127.0.0.1:{free_port()}", ready=False, worker_names="decode-0").api.url)
        expect(page.locator(".absent .line")).to_have_text("decode-0starting")
        expect(page.get_by_role("status")).to_contain_text("The server is starting")
