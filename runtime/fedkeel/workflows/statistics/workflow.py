"""The Statistics workflow, and the same figures as the first step of a run that has a model."""

import json
from collections.abc import Callable, Set
from dataclasses import dataclass, replace

from fedkeel import limits
from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.artefacts import File, Tree
from fedkeel.rounds.endings import Ending, counted
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Checkpoint, Commit, Next, Setup, Workflow, WorkflowStatus
from fedkeel.spec.statistics import Statistics as Settings
from fedkeel.status.history import HistoryLine
from fedkeel.status.result_files import STATISTICS
from fedkeel.tables.figures import Survey
from fedkeel.text import some
from fedkeel.workflows.inquiry import Inquiry, Panel, RunFails, inquire
from fedkeel.workflows.jobs import TASK_STATISTICS, Inputs
from fedkeel.workflows.statistics.figures import Described, describe

_FILE = "statistics"
RESULT_FILES = {STATISTICS: "the figures of each column"}


class Statistics(Workflow):
    """Describes the sites' tables. A run makes one commit."""

    result_files = RESULT_FILES

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            return begin(setup, _commit)
        return Ending(True, "Described", last.progress.workflow["summary"])

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        if progress is None or progress.line.sites.keys() == setup.roles.trainers:
            return WorkflowStatus()
        return WorkflowStatus(
            warnings=["The figures are of other sites than the manifest has now; start a new run"]
        )


@dataclass(frozen=True)
class Findings:
    """The figures, and the history line of the questions that gave them."""

    described: Described
    line: HistoryLine
    site_count: int
    """How many sites have answered."""
    for_tasks: str | None = None

    def added_to(self, commit: Commit) -> Commit:
        """Return a run's first commit with the figures in it. Every later commit keeps them."""
        text = self.described.model_dump_json(by_alias=True, indent=1) + "\n"
        added: dict[str, File | Tree] = {_FILE: File(text.encode())}
        if self.for_tasks:
            added[TASK_STATISTICS] = Tree({"json": self.for_tasks})
        line = commit.progress.line
        line = line.with_results("answer", {site: tasks["answer"] for site, tasks in self.line.sites.items()})
        changes = {"bytes_up": line.bytes_up + self.line.bytes_up, "bytes_down": self.line.bytes_down}
        line = line.model_copy(
            update=changes | {"software": self.line.software, "warnings": self.described.notes or None}
        )
        return replace(
            commit,
            progress=replace(commit.progress, line=line),
            artefacts={**commit.artefacts, **added},
            lasting=added.keys(),
            result_files={**commit.result_files, STATISTICS: (_FILE,)},
        )

    def for_a_model(self) -> "Findings":
        """Add the overall figures in the form in which every task gets them."""
        columns = self.described.model_dump(mode="json", by_alias=True)["columns"]
        text = json.dumps(columns, separators=(",", ":"))
        if len(text) > limits.MAX_TASK_STATISTICS_BYTES:
            raise RunFails(
                "TooManyStatistics",
                f"The figures take {len(text):,} bytes, and a task can be given "
                f"{limits.MAX_TASK_STATISTICS_BYTES:,}; choose fewer spec.statistics.columns or bins",
            )
        return replace(self, for_tasks=text)


def begin(setup: Setup, then: Callable[[Findings], Next]) -> Next:
    """Work out the figures, and go on with what `then` returns for them."""

    def inquiry(inputs: Inputs) -> Inquiry[Next]:
        return then((yield from _find(setup)))

    return inquire(inquiry, round=0, title="Statistics")


def _find(setup: Setup) -> Inquiry[Findings]:
    # A run that only scores a model may have no site that trains.
    sites = setup.roles.trainers or setup.roles.scorers
    panel = Panel(setup, 0, sites)
    needed = setup.spec.participation.answers_needed(len(sites))
    answers = yield from panel.convene(Kind.DESCRIBE, {"topic": "rows"}, needed)
    surveys = (yield from panel.ask(Kind.SURVEY, {"ofTest": False})).figures_as(Survey)
    described = yield from describe(panel, setup.spec.statistics or Settings(), surveys)
    if left_out := sorted(setup.sites.keys() - sites):
        described.notes.insert(0, f"The figures leave out {some(left_out)}, for not having the task Train")
    if silent := sorted(sites - panel.sites):
        described.notes.insert(0, f"The figures leave out {some(silent)}, for not having answered")
    line = HistoryLine(
        round=0, software=answers.result.software(), bytes_up=panel.bytes_up, bytes_down=panel.bytes_down
    )
    line = line.with_results("answer", answers.result.results(Kind.DESCRIBE))
    return Findings(described, line, len(panel.sites))


def _commit(findings: Findings) -> Commit:
    described = findings.described
    summary = (
        f"Described {counted(len(described.columns), 'column')} of {described.rows:,} rows "
        f"at {counted(findings.site_count, 'site')}"
    )
    progress = Progress(line=HistoryLine(round=0), is_line_finished=True, workflow={"summary": summary})
    return findings.added_to(Commit(progress))
