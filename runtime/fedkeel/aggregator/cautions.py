"""The warnings in a run's status: where the result may not be what its user expects.

A warning is shown whenever its text is new, so none of them holds a count that grows with the rounds.
"""

from collections.abc import Iterable, Iterator, Mapping, Set

from fedkeel.privacy.clipping import is_trained
from fedkeel.rounds.best import passed_over
from fedkeel.rounds.progress import Progress
from fedkeel.spec.goals import assumed_goal
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec
from fedkeel.tensors.layout import Layout
from fedkeel.text import some

_BUFFERS_NAMED = 12


def about_the_spec(spec: FederationSpec) -> Iterator[str]:
    method, codec = spec.aggregation.method, spec.compression.upload.codec
    if method in ("Median", "TrimmedMean") and codec in ("STC", "SKC", "SCR"):
        yield (
            f"{method} drops a change that few sites send, and {codec} sends few, so the model may barely "
            "move; upload with KC, EDEN or Float16 instead"
        )
    if spec.initial_model and spec.learner.local_tensors:
        yield "Local tensors start from each site's initial_model(), not from spec.initialModel"
    if assumption := assumed_goal(spec.evaluation.best):
        yield assumption


def about_frozen_buffers(spec: FederationSpec, layout: Layout | None) -> Iterator[str]:
    if not (spec.privacy and layout):
        return
    if names := [f"{info.name:.60}" for info in layout if not is_trained(info)]:
        yield (
            "Under privacy, the changes to buffers are discarded, so these stay frozen as in model 0: "
            f"{some(names, _BUFFERS_NAMED)}. To let each site keep its own, list them in learner.localTensors"
        )


def about_the_best_model(
    spec: FederationSpec, progress: Progress | None, *, has_ended: bool
) -> Iterator[str]:
    if progress is None:
        return
    if progress.best is None:
        yield from _missing_metric(spec, progress)
        return
    metric = progress.best.metric
    # While a model is held, the next scores may yet settle this.
    if progress.gapped_by and (has_ended or not progress.held):
        yield (
            f"The best model stays that of round {progress.best.round}, although a later one scored better "
            f"at the other sites: {some(progress.gapped_by)} failed to score it, or gave NaN or infinity"
        )
    if sites := passed_over(progress):
        yield f"The best model is chosen without {some(sites)}, from which no {metric} has come lately"


def about_mixed_code(progress: Progress | None) -> Iterator[str]:
    if not (mixed := progress and progress.mixed_code):
        return
    users: dict[str | None, list[str]] = {}
    for use in mixed.software:
        users.setdefault(use.code, []).extend(use.sites)
    versions = [f"{code:.19} at {some(sorted(sites), 1)}" for code, sites in users.items()]
    yield (
        f"Round {mixed.round} was the first to mix versions of the learner's code: {some(versions)}. "
        "If that was not meant, give every site the same code and restart it, or start a new run"
    )


def about_credentials(members: Mapping[str, Member], floors: Mapping[str, int]) -> Iterator[str]:
    if sites := [
        s for s, floor in floors.items() if s in members and 0 < members[s].entry.generation < floor
    ]:
        least = max(floors[site] for site in sites)
        advice = f"set credentialGeneration to {least} or more"
        yield f"{some(sites)} cannot join: a revocation is never undone, so {advice}"


def about_state_generations(members: Mapping[str, Member], progress: Progress | None) -> Iterator[str]:
    used = progress.state_generations if progress else {}
    lowered = [
        site
        for site, generation in used.items()
        if site in members and (members[site].entry.state_generation or generation) < generation
    ]
    if lowered:
        least = max(used[site] for site in lowered) + 1
        yield f"A lower stateGeneration resets nothing; to reset {some(lowered)}, set it to {least} or more"


def about_state_in_pods(sites_with_state: Iterable[str], state_in_pods: Set[str]) -> Iterator[str]:
    if not state_in_pods.isdisjoint(sites_with_state):
        yield (
            "The learner returns state, and a site that has no storage for it loses it with its pod. "
            "Add spec.learner.stateStorage now: doing so resets the state once"
        )


def _missing_metric(spec: FederationSpec, progress: Progress) -> Iterator[str]:
    line, rule = progress.newest_scores, spec.evaluation.best
    if not line or not (rule or line.evaluate):
        return
    wanted = f"{rule.metric!r}" if rule else "'accuracy' or 'loss'"
    reported = some([repr(name) for name in line.evaluate]) or "nothing"
    yield (
        f"No best model is chosen, so the last one stands in: evaluate reports {reported}, "
        f"and spec.evaluation.best.metric is {wanted}"
    )
