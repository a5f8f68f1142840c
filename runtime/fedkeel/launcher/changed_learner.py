"""Keeps a given learner from going on with the run of another, as when a notebook's cell has been edited."""

from pathlib import Path

from fedkeel.launcher.fresh import CannotReplace, OldRun
from fedkeel.launcher.given_learner import FINGERPRINT_FILE
from fedkeel.launcher.plan import Plan
from fedkeel.reports.runs import BadRun, load_run
from fedkeel.status.result_files import HISTORY
from fedkeel.storage.folder import Folder
from fedkeel.storage.history import readable_records, record_numbers
from fedkeel.storage.records import StorageError
from fedkeel.storage.results import STORE


def make_way_for_learner(plan: Plan, old_run: OldRun) -> None:
    """Deal with a stored run of another learner: delete it if it has nothing to lose, or raise CannotReplace.

    So a learner that failed in its first round can be mended and simply be run again.
    """
    output = plan.output
    if not (plan.learner and plan.learner.differs_from_that_of(output)):
        return
    # External sites would lose their enrolment, which goes with the run's CA.
    if _has_results(output) or any(entry.external for entry in plan.federation.spec.collaborators):
        raise CannotReplace(
            f"the learner, or something that it refers to, has changed since the run in {output} was made. "
            "To start again, add --fresh or choose another --output. "
            f"To go on with that run all the same, delete {output / FINGERPRINT_FILE}"
        )
    # A stopped --fresh has set aside a run that does have results, and that stays until a round is complete.
    has_run_aside = old_run.aside.exists()
    old_run.set_aside(plan.code)
    if not has_run_aside:
        old_run.discard()


def _has_results(output: Path) -> bool:
    """Return whether the run has completed a round, or has succeeded without one. If in doubt, it has."""
    store = Folder(output / STORE)
    try:
        if any(record.progress.round for _, record in readable_records(store, record_numbers(store)[::-1])):
            return True
        return (output / HISTORY).exists() and load_run(output).is_finished
    except (BadRun, StorageError):
        return True
