"""Says how a run stands: whom it waits for, and why."""

from collections.abc import Sequence, Set

from fedkeel.aggregator.site_health import Ledger
from fedkeel.aggregator.storage_wait import ADVICE
from fedkeel.rounds import budget
from fedkeel.rounds.machine import RoundMachine
from fedkeel.spec.schema import Federation
from fedkeel.status.live import (
    MAX_LISTED_SITES,
    TRAINING,
    WAITING_FOR_SITES,
    WAITING_FOR_STORAGE,
    Collaborators,
    Metrics,
    Phase,
    RunStatus,
    SiteStatus,
)
from fedkeel.text import some


def summarize(
    federation: Federation,
    machine: RoundMachine,
    sites: Sequence[str],
    connected: Set[str],
    ledger: Ledger,
    warnings: Sequence[str],
    lack_of_room: str | None,
) -> RunStatus:
    progress, problems, latest = machine.progress, ledger.problems(), ledger.latest
    scored = progress and progress.newest_scores
    tasks = {site: orders[0] for site in sites if (orders := machine.orders_for(site))}
    by_interest = sorted(sites, key=lambda site: (site not in problems, site in connected, site not in tasks))
    listed = sorted(by_interest[:MAX_LISTED_SITES])
    phase: Phase
    if ending := machine.ending:
        phase, reason, message = "Succeeded" if ending.succeeded else "Failed", ending.reason, ending.message
    else:
        phase = "Running" if progress else "Pending"
        stuck = (
            f"room on the disk of {site}; {ADVICE}"
            for site in tasks
            if site in connected and ledger.lacks_room(site, tasks[site])
        )
        lack = lack_of_room or next(stuck, None)
        building = sorted(ledger.building & connected)
        reason, message = _describe_wait(
            machine, budget.last_round(federation.spec, progress), list(tasks), connected, building, lack
        )
        if not progress and not tasks and federation.spec.initial_model:
            message = "Initial model: reading spec.initialModel.url"
        if short := machine.overdue_shortfall:
            message += f"; the deadline has passed, and it takes {short} more to close"
    return RunStatus(
        generation=federation.metadata.generation,
        phase=phase,
        reason=reason,
        message=message,
        round=progress.round if progress else 0,
        metrics=Metrics(
            train=progress.line.train if progress else {}, evaluate=scored.evaluate if scored else {}
        ),
        best=progress.best if progress else None,
        collaborators=Collaborators(
            total=len(sites),
            connected=len(connected),
            sites=[
                SiteStatus(
                    name=site,
                    connected=site in connected,
                    task=tasks[site].kind if site in tasks else None,
                    last_task=latest[site].order.kind if site in latest else None,
                    last_outcome=latest[site].outcome if site in latest else None,
                    problem=f"{problems[site].order}: {problems[site].message}" if site in problems else None,
                    device=latest[site].software.device or None if site in latest else None,
                )
                for site in listed
            ],
        ),
        tracebacks={s: problems[s].traceback for s in listed if s in problems and problems[s].traceback},
        warnings=[*warnings, *ledger.notices()],
        absences=ledger.absences.worst(),
    )


def _describe_wait(
    machine: RoundMachine,
    rounds: int,
    busy: Sequence[str],
    connected: Set[str],
    building: Sequence[str],
    lack: str | None,
) -> tuple[str, str]:
    if (progress := machine.progress) is None:
        step = "Initial model"
    elif machine.is_in_epilogue:
        step = "After the last round"
    else:
        step = f"Round {progress.round + 1} of {rounds}" if progress.round < rounds else "Closing evaluation"
    if lack:
        return WAITING_FOR_STORAGE, f"{step}: waiting for {lack}"
    if absent := [site for site in busy if site not in connected]:
        return WAITING_FOR_SITES, f"{step}: waiting for {some(absent)} to connect"
    if not busy:
        return TRAINING, f"{step}: saving"
    # A learner that is being built also holds up the sites that share its process.
    if building:
        return (
            TRAINING,
            f"{step}: waiting for results, and the learner of {some(building)} is still being built",
        )
    return TRAINING, f"{step}: waiting for results from {some(busy)}"
