"""Opens the store when an aggregator starts, and works out where the run goes on."""

import logging
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from fedkeel.aggregator.failures import ending_for
from fedkeel.aggregator.worker import Worker
from fedkeel.privacy import entropy
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.events import Failed, Started
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Setup
from fedkeel.spec.changes import frozen_changes
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.absences import Absences
from fedkeel.status.live import FROZEN_FIELD_CHANGED
from fedkeel.storage.bucket import Unreachable
from fedkeel.storage.enrolments import record_revocations
from fedkeel.storage.records import CommitRecord, StorageError
from fedkeel.storage.restoring import StoredRun
from fedkeel.storage.seals import sealed_steps
from fedkeel.storage.store import Store
from fedkeel.workflows.table import workflow_of

log = logging.getLogger(__name__)

_ROUNDS_TIMED = 15


@dataclass
class Past:
    """What status shows of a run's rounds so far. It does not grow with their number."""

    resumed_from: CommitRecord | None = None
    absences: Absences = field(default_factory=Absences)
    round_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_ROUNDS_TIMED))
    store_warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Start:
    """Everything that the round machine and the status begin with."""

    setup: Setup
    first_event: Started | Failed
    min_generations: Mapping[str, int] = field(default_factory=dict)
    progress: Progress | None = None
    past: Past = field(default_factory=Past)


def open_run(spec: FederationSpec, store: Store, worker: Worker) -> Start:
    """Load the stored run, if there is one. A store that cannot be used fails the run.

    This blocks, so call it in the worker's thread.
    """
    setup = Setup(spec, entropy.poisson_sample)
    min_generations: dict[str, int] = {}
    try:
        # A consortium's roster remembers the revocations of its members, for all its runs.
        if not spec.consortium:
            generations = {site: member.entry.generation for site, member in members(spec).items()}
            min_generations = record_revocations(store, generations)
        if spec.secure_aggregation:
            setup = replace(setup, sealed=sealed_steps(store))
        run = worker.saver.load()
        if run is None:
            return Start(setup, Started(), min_generations)
        past = _read_past(run)
    except Unreachable:
        # Let the process exit and be restarted, because nothing can be served without the last commit.
        raise
    except (StorageError, OSError) as error:
        return Start(setup, Failed(ending_for(error)), min_generations)

    first_event: Started | Failed = Started(worker.offer_last_commit())
    if changes := "; ".join(frozen_changes(run.spec, spec.for_storing())):
        message = f"The stored run cannot go on with this manifest: {changes}. Undo that, or start a new run"
        first_event = Failed(Ending(False, FROZEN_FIELD_CHANGED, message))
        # Use the stored spec from here on, because the status still describes the stored run.
        setup = Setup(run.spec, entropy.poisson_sample)
    progress = workflow_of(setup.spec).repair(setup, run.record.progress, run.damage)
    return Start(setup, first_event, min_generations, progress, past)


def _read_past(run: StoredRun) -> Past:
    past = Past(resumed_from=run.record, store_warnings=list(run.warnings))
    for line in run.history.lines(past.store_warnings.append):
        past.absences.add(line)
        if line.round:
            past.round_seconds.append(line.seconds)
    for warning in past.store_warnings:
        log.warning("%s", warning)
    log.info("Resuming after round %d", run.record.progress.round)
    return past
