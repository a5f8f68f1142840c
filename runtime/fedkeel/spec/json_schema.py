"""Generates the manifest's JSON Schema, for editors.

The schema lacks the rules that relate one field to another. `fedkeel validate` checks those.
"""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from fedkeel.spec.schema import Federation

FILE_NAME = "federation.schema.json"


class _ForEditors(GenerateJsonSchema):
    """A schema generator that leaves out fields' titles, and null as a type."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> dict[str, Any]:
        """Describe an optional field by its own type alone.

        With a union, an editor would offer null for every optional field, and give vaguer errors.
        """
        return self.generate_inner(schema["schema"])


def schema_text() -> str:
    schema = Federation.model_json_schema(schema_generator=_ForEditors)
    for section in schema["$defs"].values():
        for node in (section, *section["properties"].values()):
            for key, value in list(node.items()):
                if key.startswith("x-kubernetes") or value is None:
                    del node[key]
    return json.dumps({"$schema": _ForEditors.schema_dialect, **schema}, indent=1) + "\n"
