"""Decides whose state is reset when an aggregator starts.

A site starts each task from the state of the round that its order names. So to reset a site, the aggregator
only has to forget that round.
"""

from collections.abc import Mapping, Set
from dataclasses import replace

from fedkeel.rounds.progress import Progress
from fedkeel.spec.members import Member


def due_resets(progress: Progress, sites: Mapping[str, Member], state_in_pods: Set[str]) -> dict[str, str]:
    """By site, why its state has to be reset."""
    raised = _raised_generations(progress, sites)
    # Reset the sites that have been given storage. Each gets a new pod, and its state ends with the old one.
    moved = set(progress.state_in_pods) - state_in_pods
    resets = {}
    for site in sites:
        if site in raised:
            resets[site] = f"stateGeneration was raised to {raised[site]}"
        elif site in moved and site in progress.state_rounds:
            resets[site] = "it was given storage, and its earlier state ended with its pod"
    return resets


def after_resets(progress: Progress, sites: Mapping[str, Member], state_in_pods: Set[str]) -> Progress:
    resets = due_resets(progress, sites, state_in_pods)
    return replace(
        progress,
        state_rounds={site: round for site, round in progress.state_rounds.items() if site not in resets},
        state_generations=progress.state_generations | _raised_generations(progress, sites),
        state_in_pods=sorted(state_in_pods),
    )


def _raised_generations(progress: Progress, sites: Mapping[str, Member]) -> dict[str, int]:
    wanted = {site: member.entry.state_generation or 1 for site, member in sites.items()}
    return {
        site: number for site, number in wanted.items() if number > progress.state_generations.get(site, 1)
    }
