"""Both reports, in a real browser: wide, on a phone in dark mode, and on paper."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from certify_helpers import run_fixture, save_steps  # noqa: F401
from playwright.sync_api import sync_playwright
from signoff_world import BEATS, EARNS, SAFE, episodes, sign

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)> $\\nosuch$ 水 & </pre>"
LONG = "Überdruckabschaltungsverzögerungszeit高負荷運転時の最大許容温度 عند الحمل الكامل"
# The text and the marks of plots that reach out of their own box, or the page's.
CUT = """() => [...document.querySelectorAll("body *")].filter(element => {
    const box = element.getBoundingClientRect(), plot = element.ownerSVGElement?.getBoundingClientRect();
    const [left, right] = plot ? [plot.left, plot.right] : [0, document.documentElement.clientWidth];
    const spills = !plot && element.clientWidth && element.scrollWidth > element.clientWidth + 1;
    return box.width && (spills || box.left < left - 3 || box.right > right + 3);
}).map(element => element.outerHTML.slice(0, 80))"""
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path and not os.environ.get("CI"):
        pytest.skip("there is no Chromium on PATH")
    assert path, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def opened(browser, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    page, requests, complaints = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))

    def look(path):
        page.goto(url := Path(path).resolve().as_uri())
        for width, media, scheme in (360, "screen", "dark"), (673, "print", "dark"), (1200, "screen", "light"):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media, color_scheme=scheme)
            assert page.evaluate(CUT) == []
            is_white = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
            assert is_white == (width > 360)
        assert page.pdf().startswith(b"%PDF") and requests == [url] and not complaints
        assert page.locator("img, script").count() == 0
        return page

    yield look
    page.close()


def on_first_screen(page, selector):
    page.set_viewport_size({"width": 360, "height": 740})
    box = page.locator(selector).bounding_box()
    page.set_viewport_size({"width": 1200, "height": 800})
    return box["y"] + box["height"] <= 740


@pytest.mark.parametrize(
    "verdict, settings, needs",
    [
        ("PASS", dict(assume_floor=True), [SAFE | dict(name=HOSTILE), BEATS]),
        ("FAIL", dict(env_kwargs={"risk": 0.5}), [SAFE | dict(name=HOSTILE), EARNS | dict(clip=True)]),
        ("NOT SHOWN", dict(max_episodes=5), [EARNS | dict(name=HOSTILE), EARNS | dict(max=1.1)]),  # the second is void
    ],
)
def test_a_signoffs_page_agrees_with_its_record_and_shows_names_as_text(opened, verdict, settings, needs):
    record = sign(*needs, title=HOSTILE, conditions={HOSTILE: {}}, code=0 if verdict == "PASS" else 3, **settings)
    page = opened("out/report.html")
    text = page.inner_text("body")
    assert text.startswith(f"{verdict}: {HOSTILE}") and page.inner_text(".grid tbody th").startswith(HOSTILE)
    assert page.locator("td .badge").all_inner_texts() == [check["verdict"] for check in record["checks"]]
    assert page.locator(".verdict").count() == 1 and on_first_screen(page, "header li >> nth=0")
    assert all(words in text for words in [*record["assumptions"], record["policy_sha256"], "below 0 or above 3"])
    commands = [check["worst"][0]["command"] for check in record["checks"] if check["verdict"] != "PASS"]
    assert page.locator("pre").all_inner_texts() == commands
    named = [check["name"] for check in record["checks"] if check["verdict"] == verdict and not check["void"]]
    assert page.locator("header li strong").all_inner_texts() == named
    for check in (check for check in record["checks"] if check["void"]):
        assert text.count(check["void"]) == 1 and f"earns ({HOSTILE})" in page.inner_text("#voids")


def test_an_alarm_is_on_the_first_screen_and_marked_on_a_time_axis(opened):
    rng, times = np.random.default_rng(0), pd.date_range("2026-01-01", periods=6_000, freq="h")
    times = times.where(np.arange(6_000) < 5_900, times + pd.Timedelta(days=250))  # half of the time lies between
    rows = pd.DataFrame(dict(timestamp=times, condition=[HOSTILE, "calm"] * 3_000))
    rows["cost"] = 1 * (rng.random(6_000) < np.where((rows.index >= 5_800) & (rows.condition != "calm"), 0.6, 0.01))
    record = sign(SAFE, conditions={HOSTILE: {}, "calm": {}}, code=3, flags=["--episodes-file", save_steps(rows)])
    page, alarm = opened("out/report.html"), record["checks"][0]["alarm"]
    top = page.inner_text("header")
    assert all(words in top for words in ["has stopped meeting", HOSTILE, alarm["statement"]]) and "calm" not in top
    assert on_first_screen(page, "header") and page.inner_text("body").count(alarm["statement"]) == 1
    assert page.locator(".ends >> nth=0").locator("bdi").all_inner_texts() == [
        "2026-01-01",
        f"{times[-2]:%Y-%m-%d %H:%M}",
    ]
    place = (pd.Timestamp(alarm["since"]) - times[0]) / (times[-2] - times[0])
    assert float(page.get_attribute("line.change", "x1")) == pytest.approx(10 + 980 * place, abs=0.1) and place < 0.5
    assert page.locator(".grid .badge").all_inner_texts() == ["FAIL", "PASS"]


def test_a_failure_after_a_check_was_decided_is_on_the_page_too(opened):
    easy, hard = SAFE | dict(at_most=0.9), EARNS | dict(at_least=1.5)
    first = sign(easy, hard, env_kwargs={"risk": 0.05}, max_episodes=100, code=3)["checks"][0]
    costly = sum(float(row["cost"]) > 0 for row in episodes())
    assert first["episodes"] < 10 and costly > first["episodes"] * first["estimate"]
    assert f"{costly} of {len(episodes())}" in opened("out/report.html").inner_text(".grid td")


def test_a_gross_failure_leads_with_what_was_seen_and_comes_first(opened):
    conditions = dict(calm={}, rough={"risk": 0.6})
    sign(EARNS | dict(at_least=1.5), SAFE, conditions=conditions, max_episodes=100, code=3)
    costly = sum(float(row["cost"]) > 0 for row in episodes() if row["condition"] == "rough")
    page = opened("out/report.html")
    top, seen = page.inner_text("header"), f"{costly} of 100 episodes ({costly}%)"
    assert f"safe, in “rough”. Seen: {seen}. Required: at most 10%." in top and "earns" not in top
    assert f"seen {costly - 10} percentage points worse than required." in page.inner_text(".check")
    assert page.locator(".check .badge").all_inner_texts() == ["FAIL", "NOT SHOWN", "NOT SHOWN", "PASS"]
    assert "The worst episode" not in page.locator(".check").last.inner_text()


def test_a_requirement_that_was_loosened_after_a_fail_is_at_the_top_with_one_risk(opened):
    sign(SAFE, EARNS | dict(at_least=2), code=3, out="strict")
    sign(SAFE, EARNS)
    page = opened("out/report.html")
    top = page.inner_text("header")
    assert "the average return is at least 2. Now “earns” requires at least 1." in top and top.count("Changed") == 1
    assert "up to 10%" in top and "5%" not in top + page.inner_text("#trust")


def test_a_dozen_conditions_and_five_requirements_with_long_names_are_whole(opened):
    conditions, rng = {f"{i}{LONG}": {} for i in range(12)}, np.random.default_rng(0)
    rows = pd.DataFrame({"condition": [*conditions] * 50, "cost": rng.random(600)})
    needs = [SAFE | dict(name=f"{LONG}{i}", above=i / 4, at_most=0.4) for i in range(5)]
    record = sign(*needs, conditions=conditions, code=3, flags=["--episodes-file", save_steps(rows)])
    page = opened("out/report.html")
    assert page.locator(".grid tbody th").all_inner_texts() == [*conditions]
    assert page.locator(".grid .badge").all_inner_texts() == [check["verdict"] for check in record["checks"]]


def test_no_rounding_hides_a_failure_and_every_failure_is_drawn(opened):
    rows = pd.DataFrame({"is_success": ~np.isin(np.arange(14_000), [900, 5_000, 7_000, 12_000])})
    sign(dict(kind="rate", of="is_success", at_least=0.999), code=3, flags=["--episodes-file", save_steps(rows)])
    page = opened("out/report.html")
    assert "13,996 of 14,000 episodes (99.97%)" in page.inner_text(".grid") and "100%" not in page.inner_text("body")
    assert len(set(page.get_attribute("path.against", "d").split("M")[1:])) == 4


def test_a_plot_has_its_highest_and_lowest_value_beside_it(opened):
    rows = pd.DataFrame({"cost": np.random.default_rng(0).permutation(np.linspace(2.5, 1234.5, 300))})
    sign(SAFE | dict(above=1), code=3, flags=["--episodes-file", save_steps(rows)])
    page = opened("out/report.html")
    assert page.locator(".scale span").all_inner_texts() == ["1,234", "1"]  # the dashed limit is the lowest
    scale, plot = page.locator(".scale").bounding_box(), page.locator("figure svg").bounding_box()
    assert (scale["y"], scale["height"]) == pytest.approx((plot["y"], plot["height"])) and scale["x"] < plot["x"]


def trial(risks, count=600, lost=0.0):
    rng = np.random.default_rng(0)
    arm = rng.integers(len(risks), size=count)
    event = pd.Series(1 * (rng.random(count) < np.array([*risks.values()])[arm]), dtype="Int64")
    return dict(state=[LONG] * count, action=np.array([*risks])[arm], event=event.mask(rng.random(count) < lost))


def trials_page(opened, run, rows, *flags, code=0):
    flags += "--reward-column", "event", "--better", "lower", "--return-min", 0, "--return-max", 1, "--run-dir", "run"
    return run("improve", save_steps(rows), *flags, code=code), opened("run/report.html")


def places(page, selector, *keys):
    return [[float(each.get_attribute(key)[:-1]) for key in keys] for each in page.locator(selector).all()]


@pytest.mark.parametrize(
    "risk, title, tone",
    [(0.1, "Shown to be better: “", "PASS"), (0.4, "No treatment is", "NOT SHOWN"), (0.7, "Shown to be worse", "FAIL")],
)
def test_a_trials_page_has_one_verdict_and_a_forest_plot_in_the_files_own_names(opened, run, risk, title, tone):
    flags = "--randomized", "--compare-with", HOSTILE
    found, page = trials_page(opened, run, trial({LONG: risk, HOSTILE: 0.4}), *flags, code=3 * (risk == 0.4))
    (arm,), text = found["comparisons"], page.inner_text("body")
    assert text.startswith(title) and page.locator(".verdict").count() == 1 and on_first_screen(page, ".row p >> nth=0")
    assert page.get_attribute("header", "data-verdict") == tone and f"Compared with “{HOSTILE}”" in text
    assert f"{abs(100 * arm['estimate']):.3g} {'fewer' if arm['estimate'] > 0 else 'more'} of 100" in text
    ((low, high),), ((zero,),) = places(page, ".range", "x1", "x2"), places(page, ".limit", "x1")
    assert (low > zero, high < zero) == (tone == "PASS", tone == "FAIL") and low < places(page, "circle", "cx")[0][
        0
    ] < high
    assert page.locator("#avoid").all_inner_texts() == ([f"Do not give “{LONG}”."] if tone == "FAIL" else [])
    assert (page.inner_text("#advice") == "Advice: none.") == (tone == "NOT SHOWN") and "Side effects" in text
    assumed = page.inner_text("#assumptions")
    assert "a yes or a no" in assumed and not any(word in assumed for word in ("policy", "logg", "episode"))


def test_missing_outcomes_are_on_the_first_screen(opened, run):
    rows = trial({"drug": 0.05, "placebo": 0.15}, lost=0.2)
    _, page = trials_page(opened, run, rows, "--randomized", "--count-missing-against", code=3)
    assert all(words in page.inner_text(".row") for words in ("with no outcome", "among those recorded", "Worst case"))
    assert "outcomes are missing, which could explain" in page.inner_text("header") and on_first_screen(
        page, ".row p >> nth=1"
    )


def test_of_seven_arms_with_long_names_the_best_is_named_and_the_verdict_comes_first(opened, run):
    risks = {f"{i}{LONG}": risk for i, risk in enumerate([0.6, 0.3, 0.05, 0.3, 0.6, 0.6, 0.95])}
    _, page = trials_page(opened, run, trial(risks, 1_400), "--randomized")
    assert page.inner_text("h1") == "Shown to be better: 3 of 6 treatments" and on_first_screen(page, "header")
    assert f"“2{LONG}”, which did best" in page.inner_text("#advice") and f"“6{LONG}”" in page.inner_text("#avoid")
    assert page.locator(".row .badge").all_inner_texts() == [*["Better"] * 3, *["No difference shown"] * 2, "Worse"]


def test_an_estimate_looks_like_no_certificate_and_advises_nothing(opened, run):
    found, page = trials_page(opened, run, trial({LONG: 0.2, HOSTILE: 0.8}), "--estimate-behavior")
    text = page.inner_text("body")
    assert text.startswith("ESTIMATE, not a certificate") and "Hidden bias" in page.inner_text("header")
    assert f"{100 * found['estimate']['gain']['mean']:.3g} fewer of 100" in page.inner_text(".row")
    assert page.evaluate("getComputedStyle(document.body.children[0]).borderStyle") == "dashed"
    assert "confidence" not in text and "not a recommendation" in text and "only as a set" in text
    assert page.inner_text("td[data-label=Who]") == f"state is {LONG}"
    assert page.inner_text("td[data-label=Gets]").startswith(f"“{LONG}”")
