"""Puts into words how a run stands: whom it waits for, and why."""

import itertools
from collections.abc import Iterable, Mapping, Sequence, Set

from fedkeel.aggregator.site_health import SiteHealth
from fedkeel.aggregator.storage_wait import ADVICE
from fedkeel.protocol.tasks import Order
from fedkeel.rounds.machine import RoundMachine
from fedkeel.rounds.workflow import Job, Work
from fedkeel.status.live import (
    MAX_LISTED_SITES,
    TRAINING,
    WAITING_FOR_SITES,
    WAITING_FOR_STORAGE,
    Collaborators,
    Phase,
    SiteStatus,
)
from fedkeel.text import some


def describe_run(
    machine: RoundMachine,
    tasks: Mapping[str, Order],
    connected: Set[str],
    health: SiteHealth,
    transfers: Mapping[str, str],
    storage: str | None,
) -> tuple[Phase, str, str]:
    """Return the phase, the reason and the message. `tasks` has each busy site's first open task."""
    if ending := machine.ending:
        if ending.succeeded:
            return "Succeeded", ending.reason, ending.message
        return "Failed", ending.reason, ending.message
    reason, doing = _describe_wait(machine, tasks, connected, health, transfers, storage)
    message = f"{machine.title}: {doing}"
    if reason == WAITING_FOR_SITES and machine.phase.advice:
        message += f"; {machine.phase.advice}"
    elif machine.overdue_shortfall:
        message += f"; the deadline has passed, and it takes {machine.overdue_shortfall} more to close"
    phase: Phase = "Running" if machine.progress else "Pending"
    return phase, reason, message


def _describe_wait(
    machine: RoundMachine,
    tasks: Mapping[str, Order],
    connected: Set[str],
    health: SiteHealth,
    transfers: Mapping[str, str],
    storage: str | None,
) -> tuple[str, str]:
    if storage:
        return WAITING_FOR_STORAGE, f"waiting for {storage}"
    for site, order in tasks.items():
        if site in connected and health.has_full_disk(site, order):
            return WAITING_FOR_STORAGE, f"waiting for free space on the disk of {site}; {ADVICE}"
    if absent := [site for site in tasks if site not in connected]:
        return WAITING_FOR_SITES, f"waiting for {some(absent)} to connect"
    if not tasks:
        activity = machine.step.job.activity if isinstance(machine.step, Work) else Job.activity
        return TRAINING, activity
    # Name the sites that are building their learner instead of the busy ones. A build holds up every site
    # that shares its process.
    if building := sorted(site for site in health.building if site in connected):
        return TRAINING, f"waiting for results, and the learner of {some(building)} is still being built"
    transferring = [f"{site} ({progress})" for site, progress in sorted(transfers.items()) if site in tasks]
    others = [site for site in tasks if site not in transfers]
    return TRAINING, f"waiting for results from {some(transferring + others)}"


def describe_sites(
    sites: Sequence[str],
    tasks: Mapping[str, Order],
    connected: Set[str],
    health: SiteHealth,
    transfers: Mapping[str, str],
    epsilons: Mapping[str, float],
) -> tuple[Collaborators, dict[str, str]]:
    """Return the sites' status, and the tracebacks of those listed in it.

    Failing sites are listed in preference to absent ones, and those in preference to busy ones.
    """
    problems = health.problems()
    listed = _most_interesting(sites, problems.keys(), tasks.keys(), connected)
    entries = []
    tracebacks = {}
    for site in listed:
        latest = health.latest.get(site)
        problem = problems.get(site)
        device = latest.software.device if latest else ""
        entry = SiteStatus(
            name=site,
            connected=site in connected,
            task=tasks[site].kind if site in tasks else None,
            transfer=transfers.get(site),
            last_task=latest.order.kind if latest else None,
            last_outcome=latest.outcome if latest else None,
            problem=f"{problem.order}: {problem.message}" if problem else None,
            device=device or None,
            epsilon=epsilons.get(site),
        )
        entries.append(entry)
        if problem and problem.traceback:
            tracebacks[site] = problem.traceback
    return Collaborators(total=len(sites), connected=len(connected), sites=entries), tracebacks


def _most_interesting(
    sites: Sequence[str], failing: Set[str], busy: Set[str], connected: Set[str]
) -> list[str]:
    """Choose the sites to list. `sites` is in name order, and so is the result."""

    def dullness(site: str) -> tuple[bool, bool, bool, str]:
        return site not in failing, site in connected, site not in busy, site

    absent: Iterable[str] = ()
    if len(connected) < len(sites):
        absent = itertools.filterfalse(connected.__contains__, sites)
    # Idle sites rank by name, so only the first few of those that are absent, and of all, can be chosen.
    candidates = {*failing, *busy, *itertools.islice(absent, MAX_LISTED_SITES), *sites[:MAX_LISTED_SITES]}
    return sorted(sorted(candidates, key=dullness)[:MAX_LISTED_SITES])
