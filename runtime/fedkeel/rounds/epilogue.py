"""The steps between a run's last scores and its last commit.

With `localTensors`, every site saves its own whole model. External sites get the best and the last model.
With `crossSite`, one model after another is fetched from its owner and scored everywhere, so that the
aggregator holds only one at a time. No failure here fails the run, and a crash starts these steps again.
"""

from collections.abc import Generator, Iterable, Set
from dataclasses import dataclass, replace

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.rounds.orders import Planner
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.step import Step
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import GLOBAL_BEST, GLOBAL_LAST, SiteResult

_DEADLINES_TO_SAVE = 10


@dataclass(frozen=True)
class Serve:
    """Offer this model for download, then call `serving`. A site's is the one that it has just submitted."""

    owner: str
    round: int


Epilogue = Generator[Step | Serve, str, Progress]
"""It goes on when its Step has closed, or with the id of the model that is being served."""


def is_over(step: Step, spec: FederationSpec, present: Set[str]) -> bool:
    if spec.participation.may_close_early:
        step.give_up_on(step.open.keys() - present, "the site was not connected")
    # A site's own model is its only usable one, so one that is still aborting a task gets time to save it.
    is_saving = step.asked(Kind.SAVE) or step.asked(Kind.KEEP)
    return not step.open or step.deadlines_passed >= (_DEADLINES_TO_SAVE if is_saving else 1)


def epilogue(planner: Planner) -> Epilogue:
    spec, final = planner.spec, planner.progress
    best_round = final.best.round if final.best else final.round
    sites = {site: dict(tasks) for site, tasks in final.line.sites.items()}

    def ask(kind: Kind, asked: Iterable[str], model_id: str) -> Generator[Step, str, dict[str, SiteResult]]:
        orders = {s: [replace(planner.order(s, kind, final.round), model_id=model_id)] for s in asked}
        yield (step := Step(orders, spec))
        return step.results(kind)

    if spec.learner.local_tensors:
        for site, result in (yield from ask(Kind.SAVE, planner.members, planner.model_id)).items():
            sites.setdefault(site, {})["saveModel"] = result
    if outsiders := [site for site, member in planner.members.items() if member.entry.external]:
        for owner, round in ((GLOBAL_BEST, best_round), (GLOBAL_LAST, final.round)):
            model_id = yield Serve(owner, round)
            for site, result in (yield from ask(Kind.KEEP, outsiders, model_id)).items():
                tasks = sites.setdefault(site, {})
                if tasks.get("keepModel", result).outcome in (Outcome.OK, result.outcome):
                    tasks["keepModel"] = result
    matrix: dict[str, dict[str, SiteResult]] = {}
    if spec.evaluation.cross_site:
        matrix = {site: {} for site, member in planner.members.items() if "Evaluate" in member.entry.tasks}
        trainers = [site for site, member in planner.members.items() if "Train" in member.entry.tasks]
        for owner in (GLOBAL_BEST, GLOBAL_LAST, *trainers):
            if owner in trainers:
                result = SiteResult(outcome=Outcome.EMPTY, message="no training of this site's has counted")
                if owner in final.state_rounds:
                    result = (yield from ask(Kind.SUBMIT, [owner], ""))[owner]
                sites.setdefault(owner, {})["submitModel"] = result
                if result.outcome != Outcome.OK:
                    continue
            model_id = yield Serve(owner, best_round if owner == GLOBAL_BEST else final.round)
            for site, result in (yield from ask(Kind.CROSS, matrix, model_id)).items():
                matrix[site][owner] = result
    line = final.line.model_copy(update={"sites": sites})
    return final.model_copy(update={"line": line, "cross_site": matrix or None})
