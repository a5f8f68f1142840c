"""Seeds and baselines in a report."""

import json

import numpy as np
import pytest
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from fedkeel.reports.baselines import alone, subfolder
from fedkeel.reports.cautions import cautions_about
from fedkeel.reports.comparison import compare
from fedkeel.reports.groups import group_runs
from fedkeel.reports.runs import load_runs
from tests.builders import federation, wait_until
from tests.reports.conftest import charts, history, report, write_run
from tests.spec.cases import of_consortium

LOSSES = {
    None: [(1, 3), (2, 4), (3, 5)],
    "a": [(0, 8), (1, 9), (2, 10)],
    "b": [(9, 2), (9, 4), (9, 6)],
}
"""By the site that trains alone, the last model's loss at the sites a and b in each seed."""
LATE = {"evaluate": {"outcome": "late"}}
NAN = {"evaluate": {"outcome": "ok", "weight": 1, "notFinite": ["auroc"]}}


def scored(round, a, b):
    sites = {
        site: {"evaluate": {"outcome": "ok", "weight": 1, "metrics": {"loss": loss}}}
        for site, loss in (("a", a), ("b", b))
    }
    return {"round": round, "evaluate": {"loss": (a + b) / 2}, "sites": sites}


def write_study(folder, **options):
    """In every run, model 1 is the best, and model 2 is the last."""
    for site, by_seed in LOSSES.items():
        for seed, losses in enumerate(by_seed):
            spec = federation(seed=seed, **options).spec
            document = (alone(spec, site) if site else spec).model_dump(by_alias=True, exclude_defaults=True)
            lines = [scored(0, 20, 20), scored(1, 0.5, 0.5), scored(2, *losses)]
            write_run(folder / subfolder(seed, site), lines, spec=document)
    return folder


def edit_last_line(folder, edit):
    lines = history(folder)
    edit(lines[-1])
    (folder / "history.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def groups_in(*folders):
    return group_runs(load_runs(folders, lambda _: None))


def comparison_in(folder):
    federated, *baselines = groups_in(folder)
    return compare(federated, baselines)


def test_the_last_models_are_compared_seed_by_seed(tmp_path):
    found = comparison_in(write_study(tmp_path))
    assert found.caption.startswith("The last model's loss (mean of sites); lower is better.")
    assert found.rows == [
        ["federated", "3.000 ± 1.000", "", ""],
        ["a alone", "5.000 ± 1.000", "1.000 ± 1.000", "2.000 ± 1.000"],
        ["b alone", "6.500 ± 1.000", "4.000 ± 2.000", "4.000 ± 1.000"],
    ]
    assert found.findings == [
        "Scored on all sites, federating is better in every seed (a, b).",
        "Scored on a site's own data, federating is better in some seeds and worse in others (b); "
        "worse in every seed (a).",
    ]
    assert found.cautions == []


def test_with_early_stopping_the_best_models_are_compared(tmp_path):
    found = comparison_in(write_study(tmp_path, rounds=50, evaluation={"patience": 1}))
    assert found.caption.startswith("The best model's loss")
    assert found.rows[0][1] == "0.5000 ± 0"
    assert found.findings[0] == "Scored on all sites, federating is no different (a, b)."
    assert [caution[:30] for caution in found.cautions] == ["Every seed gave the same score"]


def test_unfinished_runs_are_left_out_and_missing_scores_are_pointed_out(tmp_path):
    write_study(tmp_path)
    under_way = tmp_path / "seed-2/history.jsonl"
    under_way.write_text(under_way.read_text().splitlines()[0])
    edit_last_line(tmp_path / "seed-0-alone-b", lambda line: line["sites"].update(a=LATE))
    found = comparison_in(tmp_path)
    assert found.rows[0][1] == "2.500 ± 0.707"
    assert f"left out: {tmp_path.name}/seed-2." in found.cautions[0]
    assert f"Not every site scored the model of {tmp_path.name}/seed-0-alone-b," in found.cautions[1]


def pooled_at(round, *sites):
    """A line in which only these sites gave an AUROC, and the others NaN."""
    line = {"round": round, "sites": {"a": NAN, "b": NAN}}
    if sites:
        values = {"auroc": 0.75, "auroc/average_precision": 0.5}
        record = {"kind": "auroc", "names": list(values), "roc": [[0, 0], [1, 1]]}
        line |= {"evaluate": values, "pooled": {"evaluate": {"auroc": record}}}
        line["sites"] |= {site: {"evaluate": {"outcome": "ok", "pooled": ["auroc"]}} for site in sites}
    return line


def write_pooled(folder, last, metric="auroc"):
    spec = federation(evaluation={"best": {"metric": metric}}).spec
    for site in (None, "a"):
        document = (alone(spec, site) if site else spec).model_dump(by_alias=True, exclude_defaults=True)
        write_run(folder / subfolder(0, site), [pooled_at(0, "a", "b"), last], spec=document)
    return folder


def test_a_last_model_without_a_score_is_not_replaced_by_an_earlier_one(show, tmp_path):
    study = write_pooled(tmp_path / "study", pooled_at(2))
    found = comparison_in(study)
    assert found.caption.startswith("The last model's auroc (pooled)")
    assert [row[1] for row in found.rows] == ["no score", "no score"]
    assert found.findings == []
    assert "has no score" in found.cautions[0]
    body = show(study / "seed-0")
    assert "round 0 no score" in body.text
    assert "The last model of study/seed-0 has no score" in body.text
    assert "ROC of auroc" not in charts(body)


@pytest.mark.parametrize("metric", ["auroc", "auroc/average_precision"])
def test_a_site_that_is_missing_from_every_runs_score_is_named(tmp_path, metric):
    assert (
        "lacks the data of b." in comparison_in(write_pooled(tmp_path, pooled_at(2, "a"), metric)).cautions[0]
    )


def test_runs_of_different_code_are_pointed_out_but_not_sites_of_different_code(show, tmp_path):
    def use(folder, code_at_a):
        software = [{"code": code_at_a, "sites": ["a"]}, {"code": "of b", "sites": ["b"]}]
        edit_last_line(folder, lambda line: line.update(software=software))

    study = write_study(tmp_path / "study")
    for folder in study.iterdir():
        use(folder, "old")
    assert comparison_in(study).cautions == []
    use(study / "seed-1", "new")
    (caution,) = comparison_in(study).cautions
    assert "same learner code: study/seed-0 and study/seed-1 differ" in caution
    assert show(study).text.count("same learner code") == 1
    seeds = study.glob("seed-?")
    assert "same learner code" in show(*seeds).text
    assert "same learner code" in report(study, "--csv").stderr


def test_a_consortiums_runs_of_different_learners_may_have_different_code(tmp_path):
    for name in ("heart", "lung"):
        line = scored(1, 0.5, 0.5) | {"software": [{"code": name, "sites": ["a"]}]}
        write_run(tmp_path / name, [line], spec=of_consortium(learner={"name": name})["spec"])
    assert list(cautions_about(load_runs(sorted(tmp_path.iterdir()), lambda _: None))) == []


def test_a_site_that_has_a_score_in_only_some_seeds_says_in_how_many(tmp_path):
    history = write_study(tmp_path) / "seed-2-alone-a/history.jsonl"
    history.write_text(history.read_text().replace('"metrics": {"loss": 2}', '"metrics": {}'))
    assert comparison_in(tmp_path).rows[1][2] == "0.5000 ± 0.7071 (2 seeds)"


def test_runs_are_grouped_only_if_nothing_but_the_seed_differs(tmp_path):
    for name, options in {
        "x,seed=1": {},
        "x,seed=2": {"seed": 2},
        "longer": {"seed": 3, "rounds": 9},
    }.items():
        write_run(tmp_path / name, [], **options)
    assert [(group.name, len(group.runs)) for group in groups_in(tmp_path)] == [("longer", 1), ("x", 2)]


def test_two_studies_with_the_same_baselines_keep_their_own(tmp_path):
    write_study(tmp_path / "mean")
    write_study(tmp_path / "median", aggregation={"method": "Median"})
    found = [(group.name, group.federated and group.federated.name) for group in groups_in(tmp_path)]
    assert found == [
        (f"{study}{ending}", study if ending else None)
        for study in ("mean", "median")
        for ending in ("", "-alone-a", "-alone-b")
    ]


def test_a_baseline_of_other_settings_is_not_compared(tmp_path):
    write_study(tmp_path / "old")
    write_study(tmp_path / "new", rounds=3)
    assert [group.alone for group in groups_in(tmp_path / "new/seed-0", tmp_path / "old/seed-0-alone-a")] == [
        None,
        None,
    ]


def test_the_page_draws_a_band_for_each_group_and_hides_it_with_its_curve(show, tmp_path):
    body = show(write_study(tmp_path / "study"))
    assert "a alone 5.000 ± 1.000 1.000 ± 1.000 2.000 ± 1.000" in body.text
    chart = charts(body)["evaluate: loss"]
    curves, bands = chart["data"][:3], chart["data"][3:]
    assert [curve["name"] for curve in curves] == ["federated", "a alone", "b alone"]
    for by_seed, curve, band in zip(LOSSES.values(), curves, bands, strict=True):
        last = np.mean(by_seed, axis=1)
        assert curve["y"][-1] == pytest.approx(last.mean())
        spread = [last.mean() - last.std(ddof=1), last.mean() + last.std(ddof=1)]
        assert [band["y"][0], band["y"][-1]] == pytest.approx(spread)
    body.find_element(By.CSS_SELECTOR, ".legend input").click()
    wait_until(lambda: charts(body)["evaluate: loss"]["drawn"] == 4)

    Select(body.find_element(By.TAG_NAME, "select")).select_by_visible_text("2")
    shown = body.find_element(By.CSS_SELECTOR, ".seed:not([hidden])")
    assert [curve["y"][-1] for curve in charts(shown)["evaluate: loss, by site"]["data"]] == [4, 3, 5]
