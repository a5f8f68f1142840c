"""Answers the questions of statistics and of trees, from the learner's tables."""

import numpy as np

from fedkeel.api import Result
from fedkeel.collaborator.filters import Upload, pass_filters
from fedkeel.collaborator.process.ipc import Done
from fedkeel.collaborator.results import to_report
from fedkeel.collaborator.site import Attempt, HostedSite
from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.tables.describer import Answer
from fedkeel.tensors.layout import Section
from fedkeel.tensors.questions import unpack_question
from fedkeel.trees.tree import unpack_trees


def survey_table(site: HostedSite, attempt: Attempt) -> Done:
    of_test = unpack_question(attempt.received)["ofTest"]
    answer = Answer({}, site.tables.survey(of_test=of_test))
    return _send(site, attempt, answer, Result() if of_test else Result(weight=site.tables.weight))


def describe_table(site: HostedSite, attempt: Attempt) -> Done:
    answer = site.tables.describer.answer(unpack_question(attempt.received))
    if site.settings.secure_aggregation:
        answer = Answer(answer.sums)
    return _send(site, attempt, answer, Result(weight=site.tables.weight))


def grow_tree(site: HostedSite, attempt: Attempt) -> Done:
    question = unpack_question(attempt.received)
    rows = site.tables.rows(question["plan"], of_test=False)
    rows.follow(question["forest"].tobytes())
    (tree,) = unpack_trees(question["tree"].tobytes())
    sums = {"histograms": rows.histograms(tree, question["leaves"])}
    metrics = {}
    # A metric is not masked, and the first tree's loss gives the site's share of each class.
    if not site.settings.secure_aggregation:
        metrics["loss"] = rows.loss()
    elif len(tree.features) == 1:
        # Only the root's small answer has it, because a float among the sums makes all of them wider.
        sums["loss"] = np.array([rows.loss() * len(rows)])
    return _send(site, attempt, Answer(sums), Result(weight=len(rows), metrics=metrics))


def score_trees(site: HostedSite, attempt: Attempt) -> Done:
    has_no_score = Done(Report(attempt.order, Outcome.UNSUPPORTED, lacks_method=True))
    if not site.tables.has_test_table:
        return has_no_score
    question = unpack_question(attempt.received)
    rows = site.tables.rows(question["plan"], of_test=True)
    if not len(rows):
        return has_no_score
    rows.follow(question["forest"].tobytes())
    result = Result(weight=len(rows), metrics=rows.scores())
    return Done(to_report(attempt.order, result, is_aborted=attempt.signals.is_aborted()))


def _send(site: HostedSite, attempt: Attempt, answer: Answer, result: Result) -> Done:
    report = to_report(attempt.order, result, is_aborted=attempt.signals.is_aborted())
    if not report.has_tensors:
        return Done(report)
    sections = {Section.SUMS: answer.sums} if answer.sums else {}
    if answer.figures:
        text = answer.figures.model_dump_json(by_alias=True).encode()
        sections[Section.FIGURES] = {"json": np.frombuffer(text, np.uint8)}
    return pass_filters(site, Upload(report, sections, attempt.received)).done()
