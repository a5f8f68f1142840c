import shutil

import pytest

from tests.builders import ROOT

RULE = {"method": "Custom", "entrypoint": "rule:combine"}


def test_a_rules_state_is_committed_with_its_round(project):
    aggregation = {"method": "Custom", "entrypoint": "learners:add_history"}
    project.write(aggregation=aggregation, rounds=2).play()
    project.write(aggregation=aggregation, rounds=3).play()
    assert project.model()["w"].tolist() == [3 + 1 + 3 + 6] * 3


def test_a_rule_gets_the_updates_in_name_order_and_may_change_what_it_is_given(project):
    (project.folder / "rule.py").write_text("""
def combine(model, updates, state, round):
    updates[0].tensors["w"][:] = model["w"][:] = -1
    print([(u.site, u.weight, u.metrics, u.tensors["w"].tolist()) for u in updates], flush=True)
    return {**model, "w": model["w"] * float("nan")}
""")
    sites = [{"name": "z", "config": {"step": 2, "weight": 5}}, "a"]
    output = project.write(config={"size": 1}, aggregation=RULE, sites=sites, rounds=1).run()
    seen = "[('a', 1.0, {'round': 1.0}, [1.0]), ('z', 5.0, {'round': 1.0}, [2.0])]"
    assert seen in (project.output / "logs/aggregator.log").read_text()
    assert "The model is unchanged: tensor 'w' overflowed, or became NaN" in output
    assert project.model()["w"].tolist() == [0]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "pass\ndel combine",
            "rule.py has no function or class 'combine'; check spec.aggregation.entrypoint",
        ),
        ("return {'w': model['w']}", "rule:combine: tensor 'steps' is missing"),
        ("state['me'] = state; return model", "RecursionError"),
        ("state['seen'] = {1}; return model", "['seen'] is a set"),
    ],
    ids=["absent", "incomplete", "circular", "unsavable"],
)
def test_a_faulty_rule_fails_the_run_with_the_cause(project, body, expected):
    (project.folder / "rule.py").write_text(f"def combine(model, updates, state, round):\n    {body}")
    output = project.write(aggregation=RULE).play("Failed")
    assert "The aggregation rule failed" in output
    assert expected in output


def test_a_rule_that_raises_has_its_traceback_shown(project):
    (project.folder / "rule.py").write_text("def combine(model, updates, state, round):\n    return 1 / 0")
    output = project.write(aggregation=RULE, sites="a").run(1)
    assert "Failed: The aggregation rule failed" in output
    assert 'rule.py", line 2, in combine' in output


def test_state_comes_back_in_its_stored_form_even_without_a_restart(project):
    (project.folder / "rule.py").write_text("""
def combine(model, updates, state, round):
    if round == 1:
        state["a"] = state["b"] = model["w"]
    state["a"] += 1
    return {**model, "w": state["b"]}
""")
    project.write(aggregation=RULE, rounds=3).play()
    assert project.model()["w"].tolist() == [1, 1, 1]


def test_the_clipping_example_finds_the_honest_sites_centre(project):
    shutil.copytree(ROOT / "examples/clipping", project.folder, dirs_exist_ok=True)
    project.play()
    assert project.model()["centre"] == pytest.approx([5, 5], abs=0.5)
