import csv
import io
import json
import os
import shutil
import sys

import pytest

from tests.reports.conftest import FORMULA, MARKUP, history, report


def rows(*folders):
    return list(csv.DictReader(io.StringIO(report(*folders, "--csv").stdout)))


def values(found, **wanted):
    return [float(row["value"]) for row in found if row.items() >= wanted.items()]


@pytest.fixture
def copy(runs, tmp_path):
    return shutil.copytree(runs / "<i>plain", tmp_path / "<i>plain")


def test_the_csv_has_every_figure_and_no_formula(runs):
    found, plain = rows(runs), {"run": "<i>plain"}
    assert values(found, **plain, task="evaluate", site="", metric="loss") == [6, 4, 2, 4]
    assert values(found, **plain, task="evaluate", site="007", metric="loss") == [7, 5, 3, 5]
    assert values(found, task="crossSite", site="b", model="global:best", metric="loss") == [1]
    assert values(found, run="'=private", metric="epsilon") == [
        line["epsilon"] for line in history(runs / "=private")
    ]
    assert [(row["round"], row["site"]) for row in found if row["outcome"] == "exception"] == [
        ("2", "007")
    ] * 2
    assert {(row["learner.config.note"], row["privacy.clipNorm"]) for row in found} == {
        (MARKUP, ""),
        (f"'{FORMULA}", "9"),
    }
    assert {MARKUP, f"'{FORMULA}"} <= {row["metric"] for row in found}
    assert not [cell for row in found for cell in row.values() if cell.startswith("=")]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.rstrip().encode(),
        lambda text: (text.replace("\n", "\n\n") + '{"round": 4, "tra').encode(),
    ],
    ids=["windows", "powershell", "no last newline", "being written"],
)
def test_a_history_as_people_save_it_gives_the_same_figures(runs, copy, save):
    (copy / "history.jsonl").write_bytes(save((copy / "history.jsonl").read_text()))
    assert rows(copy) == rows(runs / "<i>plain")


def test_a_run_without_its_spec_is_drawn_with_a_warning(runs, copy):
    (copy / "run-spec.json").unlink()
    assert "its settings are not compared" in report(runs / "<i>plain", copy, "--csv").stderr


def test_bad_input_is_refused_by_name_and_writes_nothing(copy, tmp_path):
    def refusal(*words):
        return report(*words, "--output", tmp_path / "page.html", expect=2).stderr

    assert "absent does not exist" in refusal(copy, tmp_path / "absent")
    assert "--csv takes no name" in refusal(copy, "--csv", tmp_path / "figures.csv")
    assert "no history.jsonl is in" in refusal(copy / "logs")
    assert "cannot write" in report(copy, "--csv", "--output", tmp_path / "no/such.csv", expect=2).stderr
    (copy / "history.jsonl").write_text('{"round": 0}\n{"round": "x"}\n')
    assert "history.jsonl, line 2: not as fedkeel writes it (round: " in refusal(copy)
    assert not (tmp_path / "page.html").exists()


def test_without_the_extra_the_page_says_what_to_install_and_csv_works(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert "run: pip install plotly" in report(runs, expect=2).stderr
    assert rows(runs)


def test_a_line_break_in_a_name_starts_no_row(runs, copy):
    count = len(rows(copy))
    (path := copy / "history.jsonl").write_text(path.read_text().replace('"loss"', r'"a\r=1+1"'))
    report(copy, "--csv", "--output", copy / "f.csv")
    with (copy / "f.csv").open(newline="") as file:
        found = list(csv.DictReader(file))
    assert (len(found), "a\r=1+1" in {row["metric"] for row in found}) == (count, True)


def test_a_folders_name_need_not_be_utf_8(copy):
    folder = copy.rename(copy.with_name(os.fsdecode(b"caf\xe9")))
    assert rows(folder)[0]["run"] == "caf\ufffd"
    report(folder, "--tensorboard")
    assert [path.stat().st_size > 0 for path in (folder / "tensorboard").iterdir()] == [True]


def test_an_image_sets_runs_apart_only_from_another_image(copy):
    spec, folders = json.loads((copy / "run-spec.json").read_text()), [copy]
    for image, columns in (("mine-1", []), ("mine-2", ["learner.image"])):
        folders.append(shutil.copytree(copy, copy.with_name(image)))
        spec["learner"]["image"] = image
        (folders[-1] / "run-spec.json").write_text(json.dumps(spec))
        assert list(rows(*folders)[0])[9:] == columns


def test_a_file_named_csv_gets_csv(copy):
    report(copy, "--output", copy / "f.CSV")
    assert (copy / "f.CSV").read_text().startswith("run,round,task,")
