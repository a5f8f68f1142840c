"""Decides whose state is reset when an aggregator starts.

A site starts each task from the round that its order names. So a reset only has to forget that round.
"""

from collections.abc import Mapping, Set

from fedkeel.rounds.progress import Progress
from fedkeel.spec.members import Member


def due_resets(progress: Progress, members: Mapping[str, Member], state_in_pods: Set[str]) -> dict[str, str]:
    """By site, why its state has to be reset."""
    # A site that is given storage gets a new pod, and the state stays behind in the old one.
    moved = set(progress.state_in_pods) - state_in_pods
    resets = {}
    for site, member in members.items():
        generation = member.entry.state_generation or 1
        if generation > progress.state_generations.get(site, 1):
            resets[site] = f"stateGeneration was raised to {generation}"
        elif site in moved and site in progress.state_rounds:
            resets[site] = "it was given storage, and its earlier state ended with its pod"
    return resets


def after_resets(progress: Progress, members: Mapping[str, Member], state_in_pods: Set[str]) -> Progress:
    resets = due_resets(progress, members, state_in_pods)
    raised = {
        site: generation
        for site, member in members.items()
        if (generation := member.entry.state_generation or 1) > progress.state_generations.get(site, 1)
    }
    changes = {
        "state_rounds": {site: round for site, round in progress.state_rounds.items() if site not in resets},
        "state_generations": progress.state_generations | raised,
        "state_in_pods": sorted(state_in_pods),
    }
    return progress.model_copy(update=changes)
