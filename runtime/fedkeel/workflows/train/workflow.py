"""Where the Train workflow goes on from a commit, and what it adds to the status."""

from collections.abc import Set
from dataclasses import replace

from fedkeel.privacy import accountant
from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Checkpoint, Damage, Next, Setup, Workflow, WorkflowStatus
from fedkeel.status.result_files import BEST, CROSS_SITE, LAST
from fedkeel.workflows import first_model
from fedkeel.workflows.train import budget, warnings
from fedkeel.workflows.train.round import open_round
from fedkeel.workflows.train.state import BEST_MODEL, HELD_MODEL, RESULT_FILES, Position, Training
from fedkeel.workflows.train.stopping import ending_after


class Train(Workflow):
    """Trains a model in rounds. The package's docstring shows the course of a run."""

    result_files = {
        BEST: "the last model",
        LAST: "the last model",
        CROSS_SITE: "each site's scores of each model",
    }

    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        if last is None:
            return first_model.begin(setup, RESULT_FILES)
        position = Position.of(last.progress)
        return ending_after(setup.spec, position) or open_round(setup, position, last.download)

    def repair(self, setup: Setup, progress: Progress, damage: Damage) -> Progress:
        training = Position.of(progress).training
        if BEST_MODEL in damage.artefacts:
            training = replace(training, ranking=replace(training.ranking, best=None))
        if HELD_MODEL in damage.artefacts:
            training = replace(training, ranking=replace(training.ranking, held=None))
        if setup.spec.privacy and not setup.spec.record_privacy and damage.later_rounds:
            # Charge for the lost rounds too, because their models may have been published. Their sampling
            # rate is lost with their commits, so they are charged as if every site had been sampled.
            spent = accountant.with_rounds(training.privacy_spent, 1.0, damage.later_rounds)
            training = replace(training, privacy_spent=spent)
        return Position(progress, training).stored()

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        spec = setup.spec
        about_the_spec = [*first_model.warnings(spec), *warnings.about_the_spec(spec)]
        if progress is None:
            return WorkflowStatus(epsilon=budget.spent_epsilon(spec, Training()), warnings=about_the_spec)
        position = Position.of(progress)
        training = position.training
        if Kind.TRAIN in asked:
            training = budget.charge_for_unfinished_round(spec, training)
        return WorkflowStatus(
            best=training.ranking.best,
            epsilon=budget.spent_epsilon(spec, training),
            warnings=[*about_the_spec, *warnings.about_spent_sites(spec, position)],
            doubts_about_best=list(warnings.about_the_best_model(spec, position, has_ended=has_ended)),
        )
