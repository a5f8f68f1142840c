import json
import os
import shutil
import subprocess

import pytest
from click.testing import CliRunner
from selenium import webdriver
from selenium.webdriver.common.by import By

from fedkeel.cli import main
from tests.builders import manifest
from tests.local.conftest import Project, new_project, project  # noqa: F401

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>$x$ &amp; %{x}'
FORMULA = '=HYPERLINK("x"),\u00e9'
LEARNER = """
from learners import Counter, Result

class Odd(Counter):
    def train(self, model, task):
        if (self.site.name, task.round) == ("007", 2):
            raise ValueError(self.config["note"])
        return super().train(model, task)

    def evaluate(self, model, task):
        loss = abs(model["w"][0] - 4) + len(self.site.name)
        return Result(metrics={"loss": loss, **dict.fromkeys(self.config["names"], 1)})
"""


def report(*words, expect=0):
    done = CliRunner().invoke(main, ["report", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done


def history(folder):
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Two real runs, with markup and formulas wherever a user chooses the text."""
    made = Project(tmp_path_factory.mktemp("reports") / "project")
    (made.folder / "odd.py").write_text(LEARNER)
    config = {"note": MARKUP, "names": [MARKUP, FORMULA], "step": 2}
    made.write(
        "odd:Odd", config, {"maxAttempts": 1}, sites=["007", "b"], rounds=3, evaluation={"crossSite": True}
    )
    private = [
        "evaluation=null",
        "privacy={mode: Central, clipNorm: 9, noiseMultiplier: 2}",
        f"learner.config.note='{FORMULA}'",
    ]
    for name, changes in (("<i>plain", []), ("=private", private)):
        flags = [f"--output=runs/{name}", "--workers=1", *(f"--set={change}" for change in changes)]
        subprocess.run([*made.command, *flags], cwd=made.folder, check=True)
    return made.folder / "runs"


def write_run(folder, lines, **options):
    """Write the result files of a run with these history lines. `options` are those of its manifest."""
    folder.mkdir(parents=True)
    (folder / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    spec = options.get("spec") or manifest(**options)["spec"]
    (folder / "run-spec.json").write_text(json.dumps(spec))
    return folder


CHARTS = """
return Object.fromEntries([...arguments[0].querySelectorAll("figure")].map(figure => {
  const plot = figure.querySelector(".plot"), all = (kind) => [...plot.querySelectorAll(kind)];
  return [plot.ariaLabel, {
    remark: figure.querySelector("small").textContent,
    width: plot.querySelector("svg")?.clientWidth,
    data: plot.data?.map(({name, x, y, z, text}) => ({name, x, y, z, text})),
    drawn: all(".scatterlayer .trace, .hm image").length,
    texts: all("text").map(text => text.textContent),
  }];
}));
"""


@pytest.fixture(scope="package")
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
