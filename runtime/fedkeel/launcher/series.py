"""`--seeds` and `--baselines`: runs a federation several times, one after another, and compares the runs.

Each run is an ordinary one in a folder of its own, so it resumes as any run does.

`--fresh` replaces the runs one at a time. It first marks them all, and a marked run is replaced when its turn
comes, even by a later command without `--fresh`. Otherwise a series that was stopped and resumed would mix
new runs with old ones. A mark is set aside and put back with its run, and any command that starts or
continues a run in that folder removes it. So only a run that is untouched since then is replaced.
"""

import contextlib
import shlex
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

from fedkeel.launcher.display import Display
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.printing import Printer
from fedkeel.launcher.run import launch
from fedkeel.launcher.summaries import show_comparison
from fedkeel.reports import baselines
from fedkeel.reports.comparison import compare
from fedkeel.reports.groups import Group
from fedkeel.reports.runs import TO_REPLACE, BadRun, load_run, runs_of_study
from fedkeel.spec.loader import ManifestError
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.workflow import WITH_ROUNDS
from fedkeel.storage.results import STORE
from fedkeel.text import some

MAX_BASELINES = 100
_FAILED = 1


class NoSeries(Exception):
    """The manifest cannot be run with these options. The message says why."""


@dataclass(frozen=True)
class _Step:
    """One run of a series. `alone` is the site that trains in it, if it is a baseline."""

    plan: Plan
    alone: str | None

    @property
    def title(self) -> str:
        who = f"{self.alone} alone" if self.alone else "federated"
        return f"seed {self.plan.federation.spec.seed}, {who}"

    @property
    def mark(self) -> Path:
        return self.plan.output / TO_REPLACE


def launch_series(plan: Plan, seeds: Sequence[int] | None, *, with_baselines: bool) -> int:
    """Run the series and return the exit code. Raise NoSeries, before anything runs, if it makes no sense."""
    spec = plan.federation.spec
    steps = _steps(plan, seeds, with_baselines)
    printer = Printer()
    if with_baselines and (dropped := baselines.dropped_settings(spec)):
        printer.say(f"A site that trains alone does without {', '.join(dropped)}.")
    if seeds and spec.workflow.type == "BoostedTrees":
        printer.warn(
            "Trees use no random numbers, so seeds matter only if the learner's tables follow site.seed."
        )
    try:
        marks = _mark_old_runs(plan.output, steps, printer) if plan.fresh else []
        succeeded, code = _run_all(steps, printer)
        if code and all(mark.exists() for mark in marks):
            # Nothing has been replaced, so the old runs still belong together.
            for mark in marks:
                mark.unlink()
        elif code and any(step.mark.exists() for step in steps):
            printer.warn("To keep the new runs and replace the rest, run the command again without --fresh.")
        if succeeded:
            _summarize(plan.output, succeeded, printer)
    except BadRun as error:
        printer.fail(f"Error: {error}")
        return _FAILED
    except OSError as error:
        printer.fail(f"Error: cannot write {error.filename} ({error.strerror}); choose another --output")
        return _FAILED
    return code


def _steps(plan: Plan, seeds: Sequence[int] | None, with_baselines: bool) -> list[_Step]:
    """List the runs seed by seed, so that a series that is stopped early can still be compared."""
    spec = plan.federation.spec
    if external := [entry.name for entry in spec.collaborators if entry.external]:
        raise NoSeries(
            f"--seeds and --baselines need every site on this machine, but {some(external)} would have to "
            "join each run with a new invite; make the runs one at a time, with --set"
        )
    specs: dict[str | None, FederationSpec] = {None: spec}
    if with_baselines:
        specs.update(_baselines(spec))
    steps = []
    for seed in seeds or (None,):
        for site, derived in specs.items():
            seeded = derived.model_copy(update={"seed": spec.seed if seed is None else seed})
            federation = plan.federation.model_copy(update={"spec": seeded})
            output = plan.output / baselines.subfolder(seed, site)
            steps.append(_Step(replace(plan, federation=federation, output=output), site))
    return steps


def _baselines(spec: FederationSpec) -> list[tuple[str, FederationSpec]]:
    """Return each site that trains, with the spec in which it does so alone."""
    trainers = baselines.trainers_of(spec)
    if spec.workflow.type not in WITH_ROUNDS:
        raise NoSeries(
            f"--baselines is for the workflows {' and '.join(WITH_ROUNDS)}, "
            f"and this manifest's is {spec.workflow.type}; remove --baselines"
        )
    if len(trainers) == 1:
        raise NoSeries(f"only {trainers[0]} trains, so it is alone already; remove --baselines")
    if len(trainers) > MAX_BASELINES:
        raise NoSeries(
            f"--baselines makes a run for each site that trains, and allows {MAX_BASELINES}, "
            f"but {len(trainers):,} train here; use fewer sites"
        )
    if not any("Evaluate" in entry.tasks for entry in spec.collaborators):
        raise NoSeries("--baselines compares scores, but no site has the task Evaluate; give it to one")
    try:
        return [(site, baselines.alone(spec, site)) for site in trainers]
    except ManifestError as error:
        raise NoSeries(f"--baselines cannot derive a manifest for a site alone: {error}") from None


def _mark_old_runs(output: Path, steps: Sequence[_Step], printer: Printer) -> list[Path]:
    """Mark the runs that the series replaces, and return the marks that are new."""
    marks = [step.mark for step in steps if (step.plan.output / STORE).exists() and not step.mark.exists()]
    for mark in marks:
        mark.write_text("fedkeel run --fresh has yet to replace this run.\n", "utf-8")
    warn_of_runs_left(output, {step.plan.output for step in steps}, printer.warn)
    return marks


def warn_of_runs_left(output: Path, replaced: Set[Path], warn: Callable[[str], None]) -> None:
    """Name the old runs in the output that `--fresh` leaves, and that a report would mix with the new."""
    # If the folder cannot be read, the run itself says so.
    with contextlib.suppress(OSError):
        if left := [str(folder) for folder in runs_of_study(output) if folder not in replaced]:
            warn(f"--fresh replaces only the runs of this command. A report would still include {some(left)}")


def _run_all(steps: Sequence[_Step], printer: Printer) -> tuple[list[_Step], int]:
    """Return the runs to compare, and the exit code.

    A baseline may fail for its own reasons, such as too little data, so the series goes on without it.
    """
    succeeded = []
    warnings: dict[str | None, set[str]] = {step.alone: set() for step in steps}
    has_baselines = any(step.alone for step in steps)
    for number, step in enumerate(steps, 1):
        printer.say(f"Run {number} of {len(steps)}: {step.title}, in {step.plan.output}")
        code = _run(step, warnings[step.alone], printer)
        if code == 0 and number == 1 and has_baselines and load_run(step.plan.output).best is None:
            printer.fail(
                "Error: no site scored the federated model, so baselines could not be compared with it; "
                "give the learner an evaluate method, or for trees a test table"
            )
            return [], _FAILED
        if code == 0:
            succeeded.append(step)
        elif not (step.alone and code == _FAILED):
            return [], code
    if failed := [step.title for step in steps if step not in succeeded]:
        printer.warn(f"These runs failed, and are left out: {'; '.join(failed)}")
    return succeeded, _FAILED if failed else 0


def _run(step: _Step, warned_of: set[str], printer: Printer) -> int:
    plan = step.plan
    if step.mark.exists() and not plan.fresh:
        printer.warn(f"Replacing the old run in {plan.output}, which a stopped --fresh had yet to replace.")
        plan = replace(plan, fresh=True)
    return launch(plan, Display(plan.federation, plan.output, is_brief=True, warned_of=warned_of))


def _summarize(output: Path, steps: Sequence[_Step], printer: Printer) -> None:
    folders: dict[str | None, list[Path]] = {}
    for step in steps:
        folders.setdefault(step.alone, []).append(step.plan.output)
    federated, *alone = [Group(tuple(map(load_run, found)), site) for site, found in folders.items()]
    printer.say("")
    if comparison := compare(federated, alone):
        show_comparison(comparison, printer)
    printer.say(f"For the charts, run: fedkeel report {shlex.quote(str(output))}")
