"""The page, in Chromium."""

import json
import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.builders import wait_until
from tests.reports.conftest import FORMULA, MARKUP, history, report

CHARTS = """
return Object.fromEntries([...arguments[0].querySelectorAll("figure")].map(figure => {
  const plot = figure.querySelector(".plot"), all = (kind) => [...plot.querySelectorAll(kind)];
  return [figure.querySelector("figcaption").textContent, {
    data: plot.data?.map(({name, x, y, z, text}) => ({name, x, y, z, text})),
    drawn: all(".scatterlayer .trace, .hm image").length,
    texts: all("text").map(text => text.textContent),
  }];
}));
"""


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (program and driver):
        (pytest.fail if "FEDKEEL_NO_SKIPS" in os.environ else pytest.skip)("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--no-proxy-server",
    ]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--window-size=1300,1000",
        "--disable-component-update",
    ]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    def show(*folders):
        report(*folders, "--output", page := tmp_path / "page.html")
        browser.get(page.as_uri())
        return browser.find_element(By.TAG_NAME, "body")

    yield show
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def charts(part):
    return part.parent.execute_script(CHARTS, part)


def test_the_page_draws_what_the_runs_recorded(show, runs):
    body, (plain, private) = show(runs), map(history, sorted(runs.iterdir()))
    overlays = charts(body.find_element(By.TAG_NAME, "section"))
    assert [curve["y"] for curve in overlays["evaluate: loss"]["data"]] == [
        [line["evaluate"]["loss"] for line in lines] for lines in (plain, private)
    ]
    for title, field in (
        ("Bytes up a round", "bytesUp"),
        ("Bytes down a round", "bytesDown"),
        ("Seconds a round", "seconds"),
    ):
        assert overlays[title]["data"][0]["y"] == [line[field] for line in plain[1:]]
    assert [curve["y"] for curve in overlays["Epsilon"]["data"]] == [
        [],
        [line["epsilon"] for line in private],
    ]
    assert overlays["Sites that trained"]["data"][0]["y"] == [2, 1, 2]

    own = charts(body.find_element(By.CSS_SELECTOR, "details.run"))
    assert {curve["name"]: curve["y"] for curve in own["evaluate: loss, by site"]["data"]} == {
        "all sites": [6, 4, 2, 4],
        "007": [7, 5, 3, 5],
        "b": [5, 3, 1, 3],
    }
    assert own["Who took part"]["data"][0]["text"] == [["trained", "failed", "trained"], ["trained"] * 3]
    matrix, (drawn,) = (
        json.loads((runs / "<i>plain/cross-site.json").read_text()),
        own["Cross-site loss"]["data"],
    )
    assert drawn["z"] == [
        [matrix[site][owner]["metrics"]["loss"] for owner in drawn["x"]] for site in drawn["y"]
    ]
    assert all(chart["drawn"] for chart in (*overlays.values(), *own.values()))
    assert "2.000 loss, round 2 4.000" in body.text
    assert "privacy.mode unset Central" in body.text


def test_runs_can_be_hidden_and_opened(show, runs):
    body = show(runs)
    for drawn in (1, 2):
        body.find_element(By.CSS_SELECTOR, ".legend input").click()
        wait_until(lambda: charts(body)["evaluate: loss"]["drawn"] == drawn)  # noqa: B023
    second = body.find_elements(By.CSS_SELECTOR, "details.run")[1]
    second.find_element(By.TAG_NAME, "summary").click()
    wait_until(lambda: {bool(chart["drawn"]) for chart in charts(second).values()} == {True})


def test_the_users_text_stays_text(show, runs, browser):
    body = show(runs)
    assert {f"evaluate: {MARKUP}", f"evaluate: {FORMULA}"} <= charts(body).keys()
    assert all(text in body.text for text in ("<i>plain", f"007, train: ValueError: {MARKUP}"))
    plot = body.find_element(By.CSS_SELECTOR, ".plot")
    browser.execute_script("Plotly.Fx.hover(arguments[0], [{curveNumber: 0, pointNumber: 1}])", plot)
    wait_until(lambda: "<i>plain" in charts(body)["evaluate: loss"]["texts"])
    assert browser.execute_script("return [window.hacked, document.querySelector('img, i')]") == [None, None]


def test_runs_that_are_empty_long_or_wide_are_drawn(show, tmp_path):
    score = {"outcome": "ok", "metrics": {"m0": 1}}
    histories = {
        "empty": [],
        "long": [{"round": n, "evaluate": {"m0": n}} for n in range(2500)],
        "wide": [
            {
                "round": 1,
                "evaluate": {f"m{n}": 1 for n in range(20)},
                "sites": {f"s-{n}": {"evaluate": score} for n in range(120)},
            }
        ],
    }
    for name, lines in histories.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    body = show(tmp_path / "wide", tmp_path / "empty", tmp_path / "long")
    rounds = charts(body)["evaluate: m0"]["data"][2]["x"]
    assert (len(rounds) <= 1000, rounds[-1]) == (True, 2499)
    assert all(text in body.text for text in ("none yet", "8 more metrics", "20 more sites"))


def test_a_failed_run_says_so_and_how_far_it_came(show, runs, tmp_path):
    failed = shutil.copytree(runs / "<i>plain", tmp_path / "failed")
    (failed / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in history(failed)[:2]))
    (failed / "run-failure.txt").write_text(MARKUP)
    text = show(failed, runs / "<i>plain").text
    assert (text.count("1 of 3 (the run failed)"), text.count(f"failed: {MARKUP}")) == (1, 1)
    assert f"{failed} failed: {MARKUP}" in report(failed, "--csv").stderr
