"""The report in headless Chromium. `CHROMIUM` names the browser if it is not on PATH."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright
from reported import MARKUP, profiled, verified

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, "Found no Chromium. Install it, or set CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    return verified(tmp_path_factory.mktemp("model"))


def watched(browser, **options):
    """A page, and a list of all that it requests, asks or complains of."""
    page, events = browser.new_page(offline=True, **options), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    return page, events


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (380, "dark")])
def test_the_page_draws_its_charts_and_loads_nothing(browser, outcome, width, scheme, tmp_path):
    outcome.report.save(file := tmp_path / "report.html")
    page, events = watched(browser, viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.goto(file.as_uri())
    assert events == [file.as_uri()]
    assert MARKUP in page.title()
    assert MARKUP in page.inner_text("h1")
    verdicts = page.locator(".verdict").all_inner_texts()
    assert verdicts == ["select declined", "array_ops applied", "kernel applied"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width

    stages, bar = outcome.report.stages, page.locator(".bar").bounding_box()["width"]
    for stage, seconds in stages.items():
        drawn = page.locator(f".bar .{stage}").bounding_box()["width"]
        assert drawn == pytest.approx(bar * seconds / sum(stages.values()), abs=2)
    assert "jnp.outer" in page.locator("table").inner_text()
    assert page.locator(".roofline polyline").bounding_box()["width"] > 200
    assert page.locator(".roofline circle").count() >= 2


def test_the_fragment_leaves_a_notebook_alone(browser, outcome):
    page, events = watched(browser)
    colour = "getComputedStyle(document.querySelector('#own')).color"
    page.set_content(f"<!doctype html><p id=own class=quiet>cell</p>{outcome._repr_html_()}")
    assert events == []
    assert page.evaluate(colour) == "rgb(0, 0, 0)"
    assert "The results match." in page.inner_text(".cliffless-report")
    assert page.locator(".roofline").is_visible()


@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (380, "dark")])
def test_a_profile_has_bars_a_listing_and_measured_points(browser, width, scheme, tmp_path):
    profile = profiled(tmp_path)
    profile.save(file := tmp_path / "profile.html")
    page, events = watched(browser, viewport={"width": width, "height": 800}, color_scheme=scheme)
    page.goto(file.as_uri())
    assert events == [file.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("h2").first.inner_text().startswith("Profile of")

    track = page.locator(".track").first.bounding_box()["width"]
    drawn = [bar.bounding_box()["width"] for bar in page.locator(".track i").all()]
    assert drawn == pytest.approx([track * line.share for line in profile.lines], abs=2)
    assert "possible cliff" in page.locator(".by-line li", has_text="matrices of 4×4").inner_text()
    row = page.locator(".listing tr", has_text="jnp.linalg.svd")
    assert MARKUP in row.inner_text()
    assert row.locator("td").first.inner_text().endswith("s")

    roof = page.locator(".roofline polyline").bounding_box()
    lowest = max(point.bounding_box()["y"] for point in page.locator(".roofline circle").all())
    assert lowest > roof["y"] + 40

    assert not page.locator(".verdict").is_visible()
    page.click("summary")
    assert page.locator(".verdict").inner_text() == "kernel applied"
