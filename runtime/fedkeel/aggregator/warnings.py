"""The warnings that any run's status may have, where the result may not be what its user expects.

A warning is shown whenever its text is new, so none of them holds a count that grows with the rounds.
"""

from collections.abc import Iterable, Iterator, Mapping, Set

from fedkeel.privacy.clipping import is_trained
from fedkeel.rounds.progress import Progress
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.text import some

_BUFFERS_NAMED = 12


def about_frozen_buffers(spec: FederationSpec, layout: BundleLayout | None) -> Iterator[str]:
    if not (spec.privacy and layout) or spec.record_privacy:
        return
    if names := [f"{info.name:.60}" for info in layout if not is_trained(info)]:
        yield (
            "Under privacy, the changes to buffers are discarded, so these stay frozen as in model 0: "
            f"{some(names, _BUFFERS_NAMED)}. To let each site keep its own, list them in learner.localTensors"
        )


def about_mixed_code(progress: Progress) -> Iterator[str]:
    mixed = progress.mixed_code
    if mixed is None:
        return
    users: dict[str | None, list[str]] = {}
    for use in mixed.software:
        users.setdefault(use.code, []).extend(use.sites)
    versions = [f"{code:.19} at {some(sorted(sites), 1)}" for code, sites in users.items()]
    yield (
        f"Round {mixed.round} was the first to mix versions of the learner's code: {some(versions)}. "
        "If that was not meant, give every site the same code and restart it, or start a new run"
    )


def about_pooled_metrics(spec: FederationSpec, progress: Progress) -> Iterator[str]:
    lines = filter(None, (progress.line, progress.newest_scores))
    by_task = [metrics for line in lines for metrics in (line.pooled or {}).values()]
    if spec.privacy and any(pooled.kind == "auroc" for metrics in by_task for pooled in metrics.values()):
        yield (
            "spec.privacy does not cover metrics, and the counts of metrics.auroc can show the score and the "
            "class of single rows. Use it only on rows that need no such protection"
        )
    for warning, round in (progress.first_warnings or {}).items():
        yield f"{warning} (first in round {round})" if round else warning


def about_state_generations(sites: Mapping[str, Member], progress: Progress) -> Iterator[str]:
    used = progress.state_generations
    lowered = []
    for site, generation in used.items():
        given = sites[site].entry.state_generation if site in sites else None
        if given and given < generation:
            lowered.append(site)
    if lowered:
        least = max(used[site] for site in lowered) + 1
        yield f"A lower stateGeneration resets nothing; to reset {some(lowered)}, set it to {least} or more"


def about_state_in_pods(sites_with_state: Iterable[str], state_in_pods: Set[str]) -> Iterator[str]:
    if not state_in_pods.isdisjoint(sites_with_state):
        yield (
            "The learner returns state, and a site that has no storage for it loses it with its pod. "
            "Add spec.learner.stateStorage now: doing so resets the state once"
        )
