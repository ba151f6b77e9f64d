"""report.html, in a real browser."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from signoff_world import BEATS, EARNS, SAFE, sign

HOSTILE = "<img src=x onerror=alert(1)> $\\nosuch$ 水 & </pre>"
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    assert path, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "verdict, settings, needs",
    [
        ("PASS", {}, [SAFE | dict(name=HOSTILE), BEATS]),
        ("FAIL", dict(env_kwargs={"risk": 0.5}), [SAFE | dict(name=HOSTILE), EARNS | dict(clip=True)]),
        ("NOT SHOWN", dict(max_episodes=5), [EARNS | dict(name=HOSTILE), EARNS | dict(max=1.1)]),  # the second is void
    ],
)
def test_the_report_needs_nothing_else_fits_a_phone_and_shows_names_as_text(browser, verdict, settings, needs):
    record = sign(*needs, title=HOSTILE, conditions={HOSTILE: {}}, code=0 if verdict == "PASS" else 3, **settings)
    page, requests, complaints = browser.new_page(viewport={"width": 360, "height": 700}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(url := Path("out/report.html").resolve().as_uri())
    assert [each for each in requests if not each.startswith("data:")] == [url] and not complaints

    text = page.inner_text("body")
    assert text.startswith(f"{verdict}: {HOSTILE}") and f"Condition: {HOSTILE}" in text
    assert page.locator("td .badge").all_inner_texts() == [check["verdict"] for check in record["checks"]]
    assert all(check["statement"] in text for check in record["checks"]) and record["policy_sha256"] in text
    commands = [episode["command"] for check in record["checks"] for episode in check["worst"]]
    assert commands and page.locator("pre").all_inner_texts() == commands
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.pdf().startswith(b"%PDF")
