"""statistics.json on the page, in the CSV and in the terminal."""

import csv
import io
import json

from selenium.webdriver.common.by import By

from fedkeel.launcher.printing import Printer
from fedkeel.launcher.summaries import show_statistics
from fedkeel.reports.runs import read_statistics
from tests.reports.conftest import FORMULA, MARKUP, report, write_run

STAMP = 1_700_000_000


def numbers(counts, **figures):
    return {
        "type": "numbers",
        "count": 40,
        "missing": 0,
        "withheld": [],
        "mean": STAMP + 0.25,
        "std": 0.5,
        "quantiles": {"0.05": STAMP - 9, "0.25": STAMP, "0.5": STAMP + 1, "0.75": STAMP + 2, "0.95": None},
        "histogram": {"edges": [STAMP + n for n in range(5)], "counts": counts},
        **figures,
    }


def text(categories, **figures):
    return {"type": "text", "count": 40, "missing": 0, "withheld": [], "categories": categories, **figures}


def write_statistics(folder, statistics):
    write_run(folder, [{"round": 0}])
    (folder / "statistics.json").write_text(json.dumps(statistics))
    return folder


def described(folder):
    small = numbers([30, None, 0, None], missing=None, std=None, withheld=["missing", "histogram"])
    rare = text({MARKUP: 30, "b": None}, withheld=["categories"])
    overall = {FORMULA: numbers([10, 10, 0, 20]), MARKUP: text({MARKUP: 30, "b": 10})}
    sites = {
        "small": {"rows": None, "columns": {FORMULA: small, MARKUP: rare}},
        "shy": {"rows": 40, "columns": {}},
    }
    return write_statistics(folder, {"rows": 80, "notes": [MARKUP], "columns": overall, "sites": sites})


def test_the_sites_are_side_by_side_and_withheld_does_not_look_like_zero(show, browser, tmp_path):
    body = show(described(tmp_path / "run"))
    assert "Rows: 80 (shy 40, small withheld)" in body.text
    assert "Learning curves" not in body.text
    of_numbers, of_text = body.find_elements(By.CLASS_NAME, "card")
    _, overall, shy, small = of_numbers.find_elements(By.TAG_NAME, "tr")
    assert overall.text.split() == ["all", "sites", "1,700,000,000.25", "0.5", "40", "0"]
    assert small.text.split() == ["small", "1,700,000,000", "n/a", "40", "withheld"]
    assert shy.text == "shy not described"

    def bars(row, kind):
        paths = row.find_elements(By.CSS_SELECTOR, f"path.{kind}")
        return sum(path.get_attribute("d").count("M") for path in paths)

    assert [bars(overall, "known"), bars(overall, "withheld")] == [3, 0]
    assert [bars(small, "known"), bars(small, "withheld")] == [1, 2]
    known, withheld = of_text.find_elements(By.CSS_SELECTOR, "tr:last-child .shares span")
    assert withheld.get_attribute("title") == "withheld"
    assert round(known.size["width"] / withheld.size["width"]) == 3

    assert of_text.find_element(By.TAG_NAME, "h3").text == MARKUP
    assert browser.execute_script("return [window.hacked, document.querySelector('img')]") == [None, None]


def test_what_does_not_fit_on_the_page_is_counted(tmp_path):
    columns = {f"c{n}": numbers([1, 2, 3, 4]) for n in range(70)}
    sites = {f"s-{n}": {"columns": {}} for n in range(103)}
    folder = write_statistics(tmp_path / "run", {"columns": columns, "sites": sites})
    report(folder, "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('class="card"') == 59
    assert "11 more columns are in the CSV" in page
    assert "3 more sites are in the CSV" in page


def test_the_csv_has_the_statistics_and_marks_what_is_withheld(tmp_path):
    rows = csv.DictReader(io.StringIO(report(described(tmp_path / "run"), "--csv").stdout))
    found = {(row["site"], row["metric"]): (row["value"], row["outcome"]) for row in rows}
    assert found["", f"'{FORMULA}/mean"] == (str(STAMP + 0.25), "")
    assert found["small", f"'{FORMULA}/missing"] == ("", "withheld")
    assert found["small", f"'{FORMULA}/std"] == ("", "")
    assert found["small", f"'{FORMULA}/histogram/{STAMP + 2}.0..{STAMP + 3}.0"] == ("0", "")
    assert found["small", f"{MARKUP}/categories/b"] == ("", "withheld")


def test_the_terminal_has_a_short_table(tmp_path, capsys):
    columns = {"[red]a\x1b\n": numbers([1], mean=None, withheld=["mean"])}
    columns |= {f"c{n}": text({"x": 5, "y": 30, "z": 6}) for n in range(999)}
    show_statistics(read_statistics(write_statistics(tmp_path / "run", {"columns": columns})), Printer())
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[2] == ["[red]a?", "40", "0", "withheld", "0.5", "1,700,000,001"]
    assert lines[3] == ["c0", "40", "0", "y,", "z", "and", "1", "more"]
    assert lines[27:] == [["and", "975", "more", "columns"]]
