"""`workflow.type: Custom`, with the real aggregator and sites."""

import json
import textwrap

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.reports import charts, page
from fedkeel.reports.runs import load_runs
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout, Section
from fedkeel.transport import messages
from fedkeel.transport.channels import Incompatible
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.site_transfers import Outgoing
from tests.builders import QUESTIONS
from tests.outside.test_joining import host

MODULE = """
import numpy as np
from fedkeel import Ask, Finish, Learner, Result

def workflow(round):
{workflow}

class Mine(Learner):
    def __init__(self, site):
        self.name = site.name

    def answer(self, question, task):
{answer}
"""
ONE_QUESTION = "return Finish(round.totals) if round.number else Ask({})"
ONE_EACH = "return Result(sums={'n': 1})"


def write(project, workflow=ONE_QUESTION, answer=ONE_EACH, **options):
    bodies = {"workflow": textwrap.indent(workflow, " " * 4), "answer": textwrap.indent(answer, " " * 8)}
    (project.folder / "mine.py").write_text(MODULE.format(**bodies))
    usual = {"workflow": {"type": "Custom", "entrypoint": "mine:workflow"}, "rounds": None}
    return project.write("mine:Mine", learner={"maxAttempts": 1}, **usual | options)


def result_of(project):
    return json.loads((project.output / "result.json").read_text())


def by_site(**sums):
    return f"return Result(sums={{'x': {{{', '.join(f'{s!r}: {x}' for s, x in sums.items())}}}[self.name]}})"


@pytest.mark.parametrize(
    ("sums", "total"),
    [
        ({"a": "2**53", "b": "1", "c": "0"}, 2**53 + 1),
        ({"a": "2**63 - 1", "b": "2**63 - 1", "c": "-2**63"}, 2**63 - 2),
        ({"a": "np.uint64(2**63 + 5)", "b": "-7", "c": "np.int8(-1)"}, 2**63 - 3),
        ({"a": "np.uint8(200)", "b": "np.uint8(200)", "c": "True"}, 401),
        ({"a": "sum([])", "b": "0.5", "c": "np.float16(60000)"}, 60000.5),
    ],
    ids=["past 2**53", "a partial total overflows", "unsigned", "narrow", "an integer among floats"],
)
def test_totals_are_exact(project, sums, total):
    write(project, answer=by_site(**sums), sites="abc").play()
    assert result_of(project) == {"x": total}
    assert type(result_of(project)["x"]) is type(total)


def test_a_question_arrives_as_it_was_asked_and_shapes_may_change(project):
    workflow = """
round.state.setdefault("totals", {})[f"q{round.number}"] = round.totals.get("grid", "none yet")
if round.number == 3:
    return Finish({"totals": round.state["totals"], "sites": round.sites, "city": round.config["city"]})
size = round.number
return Ask({"grid": np.arange(size * 2, dtype=np.int16).reshape(2, size).T, "plan": [{1: ("é", None)}, 0.1]})
"""
    answer = """
assert question["plan"] == [{1: ("é", None)}, 0.1]
assert question["grid"].dtype == np.int16
question["grid"] += 1
return Result(sums={"grid": question["grid"]}, weight=0)
"""
    write(project, workflow, answer, config={"city": "Zürich"}).play()
    assert result_of(project) == {"totals": {"q0": "none yet"}, "sites": ["a", "b"], "city": "Zürich"}
    arrays = load_file(project.output / "result.safetensors")
    assert {name: array.tolist() for name, array in arrays.items()} == {
        "totals.q1": [],
        "totals.q2": [[2, 4]],
        "totals.q3": [[2, 6], [4, 8]],
    }


def test_a_large_question_and_large_sums_travel_in_chunks(project):
    workflow = "return Finish(round.totals) if round.number else Ask({'x': np.arange(600_000)})"
    write(project, workflow, "return Result(sums={'x': question['x']})", sites="abc").play()
    assert np.array_equal(load_file(project.output / "result.safetensors")["x"], 3 * np.arange(600_000))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (
            by_site(a="np.ones(2)", b="np.ones(3)"),
            "the sum 'x' has the shape (2,) at a, but has the shape (3,) at b",
        ),
        ("return Result(sums={self.name: 1})", "the sum 'a' has the shape () at a, but is missing at b"),
        ("return Result(sums={'x': 2**62})", "the total of 'x' is too large for int64"),
        ("return Result(sums={'x': 1e308})", "the total of 'x' is too large for float64"),
        ("return Result(sums={'x': 2**64})", "the sum 'x' is too large for int64"),
        ("return Result(sums={'x': np.nan})", "the sum 'x' holds NaN or infinity"),
        ("return Result(sums={'x': [1]})", "tensor 'x' is a list; return an array"),
        ("return Result(metrics={'x': 1})", "answer returned no sums"),
        ("return None", "answer returned None"),
        ("return super().answer(question, task)", "Mine has no method answer(question, task)"),
        ("return Result(sums={'x': 1 // (self.name == 'a')})", "need every site"),
    ],
    ids=lambda value: value[-30:],
)
def test_answers_that_have_no_total_fail_the_run_with_the_cause(project, answer, message):
    assert message in write(project, answer=answer).play("Failed")
    assert not (project.output / "result.json").exists()


@pytest.mark.parametrize(
    ("workflow", "message"),
    [
        ("return 1 / 0", 'mine.py", line 6, in workflow'),
        ("return {}", "it returned a dict; return a fedkeel.Ask or a fedkeel.Finish"),
        ("return Ask(np.ones(2))", "the question is a ndarray; make it a dict"),
        ("return Ask({'when': {1}})", "question['when'] is a set"),
        ("round.state['f'] = len\nreturn Ask({})", "state['f'] is a builtin_function_or_method"),
        ("return Ask({'long': 'x' * 2**24})", "the limit is 16,777,216"),
        ("return Finish({'mean': np.nan})", "'mean' of the result is nan"),
        ("return Finish({'all': [np.ones(2)]})", "has arrays in a list"),
        ("return Finish({'a.b': np.ones(1), 'a': {'b': np.ones(1)}})", "would both be named 'a.b'"),
        ("return Finish({'names': np.array(['x'])})", "tensor 'names' has dtype"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_workflow_that_goes_wrong_fails_the_run_with_the_cause(project, workflow, message):
    assert message in write(project, workflow).play("Failed")


def test_a_corrected_workflow_goes_on_from_the_question_that_was_committed(project):
    workflow = """
if round.number == 2:
    return Finish({{"counts": round.state["counts"] + [round.totals["n"] // {divisor}]}})
round.state["counts"] = [round.totals.get("n")]
return Ask({{}})
"""
    answer = "n = task.state.get('n', 0) + 1\nreturn Result(sums={'n': n}, state={'n': n})"
    assert "ZeroDivisionError" in write(project, workflow.format(divisor=0), answer).play("Failed")
    write(project, workflow.format(divisor="len('1')"), answer).play()
    assert result_of(project) == {"counts": [2, 4]}


def test_with_min_results_the_run_goes_on_without_a_site_and_says_so(project):
    workflow = "return Finish({'sites': round.sites, **round.totals}) if round.number else Ask({})"
    answer = "return Result(sums={'x': 1 // (self.name != 'b')})"
    shown = write(project, workflow, answer, sites="abc", participation={"minResults": 2}).run()
    assert result_of(project) == {"sites": ["a", "c"], "x": 2}
    assert "b gave no answer to 1 of 1 questions: ZeroDivisionError" in shown
    assert "out/result.json" in shown
    assert "result.safetensors" not in shown


def test_fresh_removes_a_workflows_results_and_training_spares_a_file_of_that_name(project):
    write(project).play()
    project.write(rounds=1).run(0, "--fresh")
    assert not (project.output / "result.json").exists()
    (project.output / "result.json").write_text("mine")
    project.run(0, "--fresh")
    assert (project.output / "result.json").read_text() == "mine"


def test_an_external_site_answers_and_logs_its_sums(project, new_hospital):
    launcher, invite = host(project, **QUESTIONS)
    hospital = new_hospital(entrypoint="learners:Answering")
    hospital.join(invite)
    project.finish(launcher)
    assert result_of(project) == {"large": [2, 4, 6]}
    assert [entry["tensors"] for entry in hospital.sent() if entry["task"] == "answer"] == [
        ["pull", "large"]
    ] * 3


async def start(stage):
    await stage.start(**QUESTIONS | {"workflow": {"type": "Custom", "entrypoint": "tests.learners:explore"}})


async def test_a_site_that_knows_no_questions_is_refused_when_it_joins(stage, monkeypatch):
    monkeypatch.setattr(messages, "FEATURES", [name for name in messages.FEATURES if name != "questions"])
    await start(stage)
    with pytest.raises(Incompatible, match="too old for questions; upgrade it"):
        await anext(stage.site("a").directives)


async def test_an_answer_in_another_section_is_refused_and_metrics_count_answers(stage):
    await start(stage)
    site, refusals = stage.site("a"), []
    for attempt, section in enumerate((Section.MODEL, Section.SUMS), 1):
        (info,) = Layout.of({"x": np.ones(1)}, section=section)
        parcel = Outgoing(Parcel.of([TensorCodec().compress(trained_key("x", 1), info, np.ones(1))]))
        report = Report(await site.order(Kind.ANSWER, 1, attempt), Outcome.OK, 1)
        refusals.append((await site.client.submit(report, parcel)).refusal)
    assert refusals == ["answering question 1 cannot give the sections model", ""]
    assert (await stage.scrape())["fedkeel_updates_total", "test", "ok"] == 1


def test_big_endian_arrays_can_be_read_back(project):
    workflow = """
round.state["x"] = np.array([1, 2], ">f8")
return Finish({"x": round.state["x"]}) if round.number == 2 else Ask({"x": round.state["x"]})
"""
    write(project, workflow, rounds=1).play("Failed")
    assert "damaged" not in write(project, workflow).play()
    assert "damaged" not in project.play()
    assert load_file(project.output / "result.safetensors")["x"].tolist() == [1, 2]


def test_a_change_of_sites_between_questions_is_warned_of(project):
    workflow = "return Finish(round.totals) if round.number == 3 else Ask({})"
    assert "unlike" not in write(project, workflow, sites="ab", rounds=1).play("Failed")
    warning = "From question 2 on, the totals are with c and without b, unlike the earlier ones"
    assert warning in write(project, workflow, sites="ac").play()
    assert [warning in line.get("note", "") for line in project.history()] == [False, False, True, False]


def test_the_report_shows_who_answered(project):
    write(project, rounds=50).play()
    (run,) = load_runs([project.output], print)
    assert charts.participation(run, ["a", "b"]).data[0].text == (["answered"], ["answered"])
    html = page.render([run])
    assert "Sites that answered" in html
    assert "Sites that trained" not in html
    assert "<small>of 50" not in html
