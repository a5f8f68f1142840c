"""The table of workflows. CONTRIBUTING.md shows how to add one."""

from fedkeel.rounds.workflow import Workflow
from fedkeel.spec.schema import FederationSpec
from fedkeel.workflows.custom import Custom
from fedkeel.workflows.evaluate import Evaluate
from fedkeel.workflows.train.workflow import Train

WORKFLOWS: dict[str, Workflow] = {
    "Train": Train(),
    "Evaluate": Evaluate(),
    "Custom": Custom(),
}


def workflow_of(spec: FederationSpec) -> Workflow:
    return WORKFLOWS[spec.workflow.type]
