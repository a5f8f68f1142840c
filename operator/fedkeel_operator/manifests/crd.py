"""Generates the CustomResourceDefinition from the schema. `make generate` writes it out."""

import json
import sys
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel

from fedkeel.spec.fields import MAX_NAME_CHARS, Frozen, unchanged
from fedkeel.spec.schema import GROUP, KIND, PLURAL, VERSION, Federation, FederationSpec
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.reference import reference_page
from fedkeel_operator.manifests.status import FederationStatus

_RULES = "x-kubernetes-validations"
_NOTICE = "# Generated from the schema by `make generate`. Do not edit.\n"
_TEMPLATE = "{{- if .Values.crd.install }}\n%s{{- end }}\n"
_COLUMNS = [
    {"name": "Phase", "type": "string", "jsonPath": ".status.phase"},
    {"name": "Round", "type": "integer", "jsonPath": ".status.round"},
    {"name": "Rounds", "type": "integer", "jsonPath": ".spec.rounds"},
    {"name": "Metric", "type": "string", "jsonPath": ".status.best.metric"},
    {"name": "Best", "type": "number", "jsonPath": ".status.best.value"},
    {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
    {"name": "Message", "type": "string", "jsonPath": ".status.message", "priority": 1},
]


def generated_files() -> dict[str, str]:
    """By path from the repository's root. The chart has a template because Helm never upgrades its crds/."""
    # Through JSON, or values that appear twice would be written as YAML anchors.
    text = yaml.safe_dump(json.loads(json.dumps(_definition())), sort_keys=False, width=110)
    kept = text.replace("metadata:\n", "metadata:\n  annotations:\n    helm.sh/resource-policy: keep\n", 1)
    return {
        "docs/reference.md": reference_page(
            _definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        ),
        f"crds/{PLURAL}.{GROUP}.yaml": _NOTICE + text,
        "charts/fedkeel/templates/crd.yaml": _TEMPLATE % (_NOTICE + kept),
    }


def _definition() -> Object:
    schema = {
        "type": "object",
        "description": Federation.__doc__,
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            # The name becomes a label value.
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": MAX_NAME_CHARS}},
            },
            "spec": _object(FederationSpec, with_defaults=True)
            | {"description": "What to train, and where."},
            "status": _object(FederationStatus, with_defaults=False) | {"description": "How the run stands."},
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{PLURAL}.{GROUP}"},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {"kind": KIND, "plural": PLURAL, "singular": KIND.lower(), "shortNames": ["fed"]},
            "versions": [
                {
                    "name": VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": _COLUMNS,
                    "schema": {"openAPIV3Schema": schema},
                }
            ],
        },
    }


def _object(model: type[BaseModel], *, with_defaults: bool) -> Object:
    """Turn pydantic's JSON Schema into a structural one: no references, no unions, no titles."""
    source = model.model_json_schema()
    result: Object = {"type": "object", "properties": {}}
    rules = list(source.get(_RULES, ()))
    for field in model.model_fields.values():
        name = str(field.alias)
        result["properties"][name] = _value(source["properties"][name], field.annotation, with_defaults)
        rules += [_frozen_rule(name, mark) for mark in field.metadata if isinstance(mark, Frozen)]
    return result | {
        key: value for key, value in (("required", source.get("required")), (_RULES, rules)) if value
    }


def _value(source: Object, annotation: Any, with_defaults: bool) -> Object:
    # An optional field is its type or null, and the API server drops nulls by itself.
    node = {k: v for k, v in (source.get("anyOf", [{}])[0] | source).items() if k not in ("anyOf", "title")}
    default = node.pop("default", None)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if flag in node:
            # In OpenAPI 3.0 these are flags on the bound.
            node[bound], node[flag] = node[flag], True
    nested = next((k for k in (annotation, *get_args(annotation)) if _is_model(k)), None)
    if nested and node.pop("$ref", None):
        node |= _object(nested, with_defaults=with_defaults)
        if default is not None:
            # Spelled out, because the API server checks a default against the rules before filling it in.
            default = {
                name: field["default"] for name, field in node["properties"].items() if "default" in field
            }
    elif nested:
        node["items"] = _object(nested, with_defaults=with_defaults)
    elif node.get("additionalProperties") is True:
        del node["additionalProperties"]
        node["x-kubernetes-preserve-unknown-fields"] = True
    if with_defaults and default not in (None, ""):
        node["default"] = default
    return node


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, BaseModel)


def _frozen_rule(name: str, mark: Frozen) -> Object:
    return {
        "rule": mark.rule or unchanged(name),
        "fieldPath": f".{name}",
        "reason": "FieldValueForbidden",
        "message": "cannot change during a run; undo the edit, or create another Federation",
    }


if __name__ == "__main__":
    for path, content in generated_files().items():
        Path(sys.argv[1], path).write_text(content, encoding="utf-8")
