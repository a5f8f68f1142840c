"""The page, in Chromium."""

import json
import shutil

import pytest
from selenium.webdriver.common.by import By

from tests.builders import wait_until
from tests.reports.conftest import FORMULA, MARKUP, charts, history, report, write_run

pytestmark = pytest.mark.slow(
    "runtime/fedkeel/reports/*",
    "runtime/fedkeel/pooling/*.py",
    "runtime/fedkeel/storage/history.py",
    "runtime/fedkeel/cli/report.py",
    "tests/reports/conftest.py",
)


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
    assert "loss mean of sites 2.000 round 2 4.000" in body.text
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


def test_a_leftover_chart_is_as_wide_as_the_others_and_a_constant_comes_last(show, tmp_path):
    lines = [{"round": n, "evaluate": {"admitted": 920, **dict.fromkeys("wxyz", n)}} for n in range(3)]
    body = show(write_run(tmp_path / "five", lines))
    curves = body.find_element(By.CSS_SELECTOR, ".charts")
    plots = curves.find_elements(By.CSS_SELECTOR, ".plot")
    assert plots[-1].get_attribute("aria-label") == "evaluate: admitted"
    assert plots[-1].location["y"] > plots[0].location["y"]
    assert len({chart["width"] for chart in charts(curves).values()}) == 1


def test_a_lone_curve_fills_the_page_and_a_phone_needs_no_scrolling(show, runs, browser, tmp_path):
    body = show(write_run(tmp_path / "lone", [{"round": n, "evaluate": {"loss": n}} for n in range(3)]))
    assert charts(body)["evaluate: loss"]["width"] == body.find_element(By.TAG_NAME, "h1").size["width"]
    phone = {"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    try:
        show(runs)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 380
    finally:
        browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def pooled_line(round, roc, matrix):
    classes = {"classes/accuracy": 0.7, **{f"classes/recall/{label}": 0.5 for label in range(30)}}
    pooled = {
        "auroc": {"kind": "auroc", "names": ["auroc"], "roc": roc},
        "classes": {"kind": "confusion", "names": list(classes), "matrix": matrix},
        "patients": {"kind": "total", "names": ["patients"]},
    }
    values = {"loss": 1, "auroc": 0.8, "patients": 920, **classes}
    return {"round": round, "evaluate": values, "pooled": {"evaluate": pooled}}


def test_pooled_metrics_are_labelled_and_drawn_for_the_last_model(show, tmp_path):
    first = pooled_line(0, [[0, 0], [1, 1]], [[9, 0], [9, 0]])
    for seed, (height, hits) in enumerate([(0.6, 6), (0.8, 7)]):
        last = pooled_line(2, [[0, 0], [0.2, height], [1, 1]], [[hits, 10 - hits], [0, 40]])
        write_run(tmp_path / f"study/seed-{seed}", [first, last], seed=seed)
    found = charts(show(tmp_path / "study").find_element(By.TAG_NAME, "section"))
    assert {title: chart["remark"] for title, chart in found.items() if title.startswith("evaluate")} == {
        "evaluate: loss": "mean of sites",
        "evaluate: auroc": "pooled",
        "evaluate: patients": "pooled total",
        "evaluate: classes/accuracy": "pooled",
    }
    curve, _ = found["ROC of auroc"]["data"]
    assert curve["y"][curve["x"].index(0.2)] == pytest.approx(0.7)
    assert found["classes"]["data"][0]["text"] == [["6.5", "3.5"], ["0", "40"]]
    assert all(chart["drawn"] for chart in found.values())
