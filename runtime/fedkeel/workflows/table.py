"""The table of workflows. CONTRIBUTING.md shows how to add one."""

from fedkeel.rounds.workflow import Workflow
from fedkeel.spec.schema import FederationSpec
from fedkeel.workflows.custom import Custom
from fedkeel.workflows.evaluate import Evaluate
from fedkeel.workflows.secure.workflow import Secured
from fedkeel.workflows.statistics import workflow as statistics
from fedkeel.workflows.train.workflow import Train
from fedkeel.workflows.trees.workflow import BoostedTrees

WORKFLOWS: dict[str, Workflow] = {
    "Train": Train(),
    "Evaluate": Evaluate(),
    "Statistics": statistics.Statistics(),
    "BoostedTrees": BoostedTrees(),
    "Custom": Custom(),
}


def workflow_of(spec: FederationSpec) -> Workflow:
    workflow = WORKFLOWS[spec.workflow.type]
    return Secured(workflow) if spec.secure_aggregation else workflow


def result_files_of(spec: FederationSpec) -> dict[str, str]:
    """Return the files that this run may leave beside its history, each with a few words on what it holds."""
    return {**workflow_of(spec).result_files, **(statistics.RESULT_FILES if spec.makes_statistics else {})}
