"""The public surface, as lines.

Most lines are offers, which a later release has to keep. A line `OWNER ! RULE` is a demand on users, and
an owner that has been released may gain none.
"""

import functools
import importlib
import inspect
import json
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import click
import yaml
from google.protobuf import descriptor_pb2
from prometheus_client import REGISTRY

from fedkeel.aggregator.metrics import RunMetrics
from fedkeel.cli import main
from fedkeel.process import Exit
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.reports.figures import Figure
from fedkeel.rounds.progress import Progress
from fedkeel.scripts.serving import ScriptTask
from fedkeel.scripts.site import ScriptSite
from fedkeel.spec.schema import KIND, VERSION
from fedkeel.spec.site_file import SiteFile
from fedkeel.status.history import HistoryLine
from fedkeel.status.result_files import OF_EVERY_RUN
from fedkeel.storage.records import CommitRecord
from fedkeel.transport import federation_pb2
from fedkeel.workflows.table import WORKFLOWS
from fedkeel_operator import plugin
from fedkeel_operator.controller import metrics as operator_metrics
from fedkeel_operator.controller import reporting
from fedkeel_operator.manifests.frozen import frozen_paths
from fedkeel_operator.manifests.status import FederationStatus
from tests.builders import ROOT, federation
from tests.operator.test_manifests import build

PINNED = Path(__file__).with_name("released.txt")
DEMAND = " ! "
MODULES = (
    "fedkeel",
    "fedkeel.metrics",
    "fedkeel.learning.torch",
    "fedkeel.learning.trainer",
    "fedkeel.learning.partition",
    "fedkeel.learning.table",
)
LISTED = "be one of those listed"
_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_BOUNDS = (*_FLOORS, *_CEILINGS, "pattern", "format", "multipleOf", "uniqueItems", "const")


def surface():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        *python_names(),
        *commands(main, "command fedkeel"),
        *commands(plugin.commands, "command kubectl fedkeel"),
        *custom_resources(),
        *(f"crd {VERSION}.spec.{path}{DEMAND}frozen" for path in frozen_paths()),
        *fields(SiteFile.model_json_schema(), "file site.yaml"),
        *fields(HistoryLine.model_json_schema(), "file history.jsonl"),
        *fields(json.loads((ROOT / "charts/fedkeel/values.schema.json").read_text()), "chart values"),
        *(f"file {name}" for name in OF_EVERY_RUN),
        *(f"file {name}" for workflow in WORKFLOWS.values() for name in workflow.result_files),
        *(f"csv column {place} is {name}" for place, name in enumerate(Figure._fields, 1)),
        *(f"exit {code.name} is {code.value}" for code in Exit),
        *(f"extra {name}" for name in project["optional-dependencies"] if name != "dev"),
        *(f"script {name}" for name in project["scripts"]),
        *kubernetes_names(),
        *metrics(),
        *protocol(),
    }


def breaks(released, current):
    lost = {
        line for line in released - current if DEMAND not in line and not _is_free(line, released, current)
    }
    demands = {
        line
        for line in current - released
        if DEMAND in line and line.partition(DEMAND)[0] in released and not _is_looser(line, released)
    }
    return sorted({f"no longer: {line}" for line in lost} | {f"newly demanded: {line}" for line in demands})


def _is_free(offer, released, current):
    """Whether it is one of a list that has given way to any value."""
    owner, is_choice, _ = offer.partition(" may be ")
    demand = f"{owner}{DEMAND}{LISTED}"
    return is_choice and " of type " not in offer and owner in current and demand in released - current


def _is_looser(demand, released):
    start, _, value = demand.rpartition(" ")
    if start.endswith(f"{DEMAND}pattern"):
        # A pattern that has only gained an alternative matches all that it did.
        return any(demand.startswith(f"{line}|") for line in released)
    if (bound := start.partition(DEMAND)[2]) not in (*_FLOORS, *_CEILINGS):
        return False
    sign = 1 if bound in _CEILINGS else -1
    earlier = [line.rpartition(" ")[2] for line in released if line.startswith(f"{start} ")]
    return any(sign * json.loads(value.lower()) >= sign * json.loads(was.lower()) for was in earlier)


def custom_resources():
    for path in (ROOT / "crds").glob("*.yaml"):
        crd = yaml.safe_load(path.read_text())["spec"]
        names = crd["names"]
        yield from (f"crd name {name}" for name in (names["plural"], *names.get("shortNames", ())))
        # The lines of the first release, which had only Federations, name no kind.
        owner = "crd" if names["kind"] == KIND else f"crd {names['kind']}"
        for version in crd["versions"]:
            yield from fields(version["schema"]["openAPIV3Schema"], f"{owner} {version['name']}")


def kubernetes_names():
    """What people's selectors, podTemplates and scripts name."""
    for site, workload in build(sites="a").items():
        owner, template = (
            f"pod {'of a site' if site else 'of the aggregator'}",
            workload.job["spec"]["template"],
        )
        yield from (
            f"{owner} has the label {key}={value}" for key, value in template["metadata"]["labels"].items()
        )
        for container in template["spec"]["containers"]:
            yield f"{owner} has the container {container['name']}"
            yield from (f"{owner} has the port {port['name']}" for port in container.get("ports", ()))
            yield from (f"{owner} has the variable {variable['name']}" for variable in container["env"])
    status = reporting.next_status(FederationStatus(), 1, None, None, datetime.now(UTC))
    yield from (f"condition {condition.type}" for condition in status.conditions)


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from python_object(getattr(module, name), f"python {module.__name__}.{name}")
    # Users are handed these without importing them.
    yield from python_object(ScriptSite, "python fedkeel.connect()")
    yield from python_object(ScriptTask, "python fedkeel.connect().tasks()")


def python_object(found, owner):
    yield from signature(found, owner)
    if inspect.isclass(found):
        yield from (f"{owner}{DEMAND}define {method}" for method in getattr(found, "__abstractmethods__", ()))
        for member in {*dir(found), *inspect.get_annotations(found)}:
            if not (member.startswith("_") or hasattr(Exception, member)):
                yield from signature(getattr(found, member, None), f"{owner}.{member}")


def signature(function, owner):
    yield owner
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    for place, parameter in enumerate(
        p for p in parameters if p.name != "self" and not p.name.startswith("_")
    ):
        yield f"{owner}({parameter.name})"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{owner}({parameter.name}) is argument {place}"
        if parameter.default is parameter.empty:
            yield f"{owner}{DEMAND}give {parameter.name}"
        elif isinstance(parameter.default, str | int | float | None):
            yield f"{owner}({parameter.name}) defaults to {parameter.default!r}"


def commands(command, owner):
    yield owner
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{owner} {name}")
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for parameter in command.params:
        words = [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
        takes = "nothing" if getattr(parameter, "is_flag", False) else parameter.nargs
        for word in words:
            yield f"{owner} {word} takes {takes}"
            yield from [f"{owner} {word} repeats"] * parameter.multiple
            kind = parameter.type
            limits = {"enum": getattr(kind, "choices", None)}
            limits |= {"minimum": getattr(kind, "min", None), "maximum": getattr(kind, "max", None)}
            yield from fields({k: v for k, v in limits.items() if v is not None}, f"{owner} {word}")
        if isinstance(parameter.default, str | int | float) and takes != "nothing":
            yield f"{owner} {words[0]} defaults to {parameter.default}"
        if parameter.required:
            yield f"{owner}{DEMAND}give {words[0]}"


def fields(node, owner, root=None):
    root = root or node
    yield owner
    for branch in node.get("anyOf", ()):
        yield from fields(branch, owner, root)
    if "$ref" in node:
        node = functools.reduce(dict.get, node["$ref"].split("/")[1:], root) | node
    kinds = node.get("type", [])
    yield from (f"{owner} may be of type {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds))
    yield from (f"{owner} may be {value}" for value in node.get("enum", ()))
    if "enum" in node:
        yield f"{owner}{DEMAND}{LISTED}"
    if node.get("x-kubernetes-preserve-unknown-fields"):
        yield f"{owner} keeps any field"
    if node.get("additionalProperties") is False:
        yield f"{owner}{DEMAND}have no other field"
    if node.get("default") is not None and "properties" not in node:
        yield f"{owner} defaults to {json.dumps(node['default'])}"
    yield from (f"{owner}{DEMAND}{bound} {node[bound]}" for bound in _BOUNDS if bound in node)
    yield from (f"{owner}{DEMAND}give {name}" for name in node.get("required", ()))
    rules = node.get("x-kubernetes-validations", ())
    yield from (f"{owner}{rule['fieldPath']}{DEMAND}frozen" for rule in rules if "fieldPath" in rule)
    for name, inner in node.get("properties", {}).items():
        yield from fields(inner, f"{owner}.{name}", root)
    for key in ("items", "additionalProperties"):
        if isinstance(node.get(key), dict):
            yield from fields(node[key], f"{owner}[]", root)


def metrics():
    """From a scrape with something in every family."""
    scored = {"outcome": "ok", "metrics": {"loss": 1}}
    line = HistoryLine(round=1, train={"loss": 1}, sites={"a": {"train": scored}})
    run = RunMetrics(federation(), set, lambda: 1.0, lambda: {"a": 1.0})
    run.show(CommitRecord.model_construct(time=1, progress=Progress(line=line)))
    run.count_task(Report(Order(Kind.TRAIN, 1), Outcome.OK))
    operator_metrics.REQUESTS.labels("GET", 200)
    degraded = {"conditions": [{"type": "Degraded", "status": "True", "reason": "Crashed"}]}
    operator_metrics.show([{"metadata": {"namespace": "n", "name": "f"}, "status": degraded}])
    member = {"name": "a", "enrolled": True, "online": True, "version": "1", "decisions": {"f": "Approved"}}
    consortium = {"metadata": {"namespace": "n", "name": "c"}, "status": {"members": [member]}}
    operator_metrics.show_consortia([consortium])
    for family in (*run.registry.collect(), *REGISTRY.collect()):
        for sample in family.samples:
            if sample.name.startswith("fedkeel_") and not sample.name.endswith("_created"):
                yield f"metric {sample.name} is a {family.type}"
                yield from (f"metric {sample.name} has the label {label}" for label in sample.labels)


def protocol():
    """From the generated code, which another test holds to the .proto."""
    file = descriptor_pb2.FileDescriptorProto.FromString(federation_pb2.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for method in service.method:
            sent, got = "stream " * method.client_streaming, "stream " * method.server_streaming
            name = f"{file.package}.{service.name}/{method.name}"
            yield f"proto {name}({sent}{method.input_type}) {got}{method.output_type}"
    for message in file.message_type:
        yield from message_lines(message, f"proto {message.name}")
    yield from (f"proto {enum.name}.{v.name} = {v.number}" for enum in file.enum_type for v in enum.value)


def message_lines(message, owner):
    for field in message.field:
        kind = field.type_name or field.Type.Name(field.type)
        presence = "oneof " * field.HasField("oneof_index")
        yield f"{owner}.{field.name} = {field.number}, {presence}{field.Label.Name(field.label)} {kind}"
    yield from (f"{owner}.{v.name} = {v.number}" for enum in message.enum_type for v in enum.value)
    for inner in message.nested_type:
        yield from message_lines(inner, f"{owner}.{inner.name}")
