"""The page in real Chromium."""

import os
import re
import shutil
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.support import hosted
from tests.support.fake import babble, fake_model, saying
from unspool import Store
from unspool.server.presets import BUILT_IN

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 1280, "height": 800}), []
    expect.set_options(timeout=30_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    yield page
    page.close()
    assert faults == []


def slowly(tokens, size):
    time.sleep(0.01)
    return babble(tokens, size)


def say(page, text):
    count = page.locator("article.assistant").count()
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("article.assistant")).to_have_count(count + 1)
    expect(page.get_by_role("button", name="Regenerate")).to_be_visible()


def test_markdown_is_shown_and_markup_is_not(page):
    said = "**bold** <img src=x onerror=alert(1)> [a](javascript:alert(1)) ![b](http://example.org/b.png)\n- one\n  - two\n```\n<b>\n```"
    with fake_model(saying(said), context=1024) as model, hosted(model) as url:
        page.goto(url)
        say(page, "<script>alert(1)</script>")
        body = page.locator("article.assistant .body")
        assert [body.locator(tag).all_inner_texts() for tag in ("strong", "li li", "pre")] == [
            ["bold"],
            ["two"],
            ["<b>"],
        ]
        assert page.locator("main img, main script, main b, a[href^=javascript], nav script").count() == 0
        expect(body).to_contain_text("<img src=x")


def test_stop_regenerate_edit_and_the_shared_store(page, home):
    with (
        fake_model(slowly, context=256) as model,
        Store() as store,
        hosted(model, store=store, presets=BUILT_IN) as url,
    ):
        page.goto(url)
        page.get_by_label("Longest reply").fill("1000000")
        page.get_by_label("Message", exact=True).fill("first")
        page.keyboard.press("Enter")
        expect(page.locator("article.assistant .body")).to_contain_text(re.compile(r"\w"))
        page.keyboard.press("Escape")
        page.get_by_label("Longest reply").fill("8")
        page.get_by_role("button", name="Regenerate").click()
        expect(page.locator("article.assistant .body")).to_have_text(re.compile(r"^.{1,8}$"))
        page.locator("article.user").get_by_role("button", name="Edit").click()
        page.get_by_label("Edited message").fill("changed")
        page.get_by_role("button", name="Save").click()
        expect(page.locator("#chat-list")).to_contain_text("changed")
        model.resume(store, 1).send("from a terminal", max_tokens=2).wait()
        page.reload()
        expect(page.locator("article.user .body")).to_have_text(["changed", "from a terminal"])


def test_the_window_recall_and_token_odds(page):
    with fake_model(context=400) as model, hosted(model, presets=BUILT_IN) as url:
        page.goto(url)
        page.get_by_label("Longest reply").fill("10")
        for text in ["My parrot is green.", *(f"{word} " * 14 for word in ("apple", "grape", "lemon", "melon"))]:
            say(page, text)
        expect(page.locator("article").first).to_have_class(re.compile("outside"))
        page.get_by_label("Colour new replies").check()
        page.get_by_label("Preset").select_option("precise")
        page.get_by_role("slider", name="top_k").fill("2")
        say(page, "My parrot?")
        expect(page.locator("article").first).to_have_class(re.compile("recalled"))
        expect(page.locator("#meter-text")).to_have_text(re.compile(r"[1-4]\d\d of 400 tokens"))
        page.locator(".tokens span").first.focus()
        page.keyboard.press("ArrowRight")
        page.keyboard.press("Enter")
        assert page.locator("#token td:last-child").all_inner_texts()[2:] == ["TopK"] * 6


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_room_on_a_phone_behind_a_key(page, scheme):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme=scheme)
    with fake_model(context=512, defaults={"max_tokens": 90}) as model, hosted(model, api_key="secret") as url:
        page.goto(url)
        page.get_by_label("This server needs its key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("#model")).to_have_text("fake")
        page.get_by_role("button", name="Chats").click()
        page.get_by_role("button", name="New room").click()
        say(page, "Hello")
        say(page, "")
        assert sorted(page.locator("article.assistant .who span").all_inner_texts()) == ["Ada", "Bo"]
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red > 128) == (scheme == "light")
