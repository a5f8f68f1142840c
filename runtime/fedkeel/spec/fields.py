"""Building blocks of the schema, and the marks from which the CRD's rules are generated."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    """A mapping in the manifest, as strict about types and unknown fields as the API server."""

    # Most processes use few of the models, and building them all would slow every start.
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        # The API server treats a null as an absent field.
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


@dataclass(frozen=True)
class Frozen:
    """Marks a field that cannot change during a run: CEL refuses the edit, unless `runId` changes too."""

    shapes_result: bool = True
    """Whether resuming from a commit made with another value is refused too."""
    rule: str = ""
    """The CEL rule, on the section that holds the field, if plain equality will not do."""


@dataclass(frozen=True)
class Parameters:
    """Says which parameters go with which choice, such as `trimFraction` with the method TrimmedMean.

    `selector` names the field that holds the choice, and `owners` gives the choices that each parameter
    belongs to. `rules` enforces this in the API server, and `check` enforces it in Python.
    """

    selector: str
    owners: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...] = ()

    def rules(self) -> Iterator[tuple[str, str]]:
        for name, owners in self.owners.items():
            applies = f"self.{self.selector} in {list(owners)}"
            yield f"!has(self.{name}) || {applies}", self._misplaced(name)
            if name in self.required:
                yield f"has(self.{name}) || !({applies})", self._missing(name)

    def check(self, section: Section) -> None:
        values = section.model_dump(by_alias=True)
        for name, owners in self.owners.items():
            given = values[name] is not None
            applies = values[self.selector] in owners
            if given and not applies:
                raise ValueError(self._misplaced(name))
            if applies and not given and name in self.required:
                raise ValueError(self._missing(name))

    def _misplaced(self, name: str) -> str:
        return f"{name} is only for {self.selector} {' or '.join(self.owners[name])}; remove it"

    def _missing(self, name: str) -> str:
        return f"{name} is required with {self.selector} {' or '.join(self.owners[name])}"


def cel(*rules: tuple[str, str]) -> dict[str, Any]:
    """Turn (rule, message) pairs into the schema's CEL rules.

    Only the API server runs CEL, so a validator beside each rule makes the same check in Python.
    """
    return {"x-kubernetes-validations": [{"rule": rule, "message": message} for rule, message in rules]}


def unchanged(path: str) -> str:
    """Return a CEL expression that is true if an edit leaves the optional field at `path` as it was."""
    new = f"self.{path}"
    old = f"oldSelf.{path}"
    return f"has({new}) == has({old}) && (!has({new}) || {new} == {old})"


IS_NEW_RUN = f"!({unchanged('runId')})"
"""This CEL expression, in a rule on the spec, is true if an edit changes `runId`."""

MAX_NAME_CHARS = 63
MAX_CONSORTIUM_NAME_CHARS = 40
"""A consortium's name begins the names of its Services and its pod."""
LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
LABEL_PATTERN = rf"^{LABEL}$"
SUBDOMAIN_PATTERN = rf"^{LABEL}(\.{LABEL})*$"
SERVICE_PATTERN = r"^[a-z]([-a-z0-9]*[a-z0-9])?$"
HEX_PATTERN = r"^([0-9a-f]{2})+$"
ENTRYPOINT_PATTERN = r"^[A-Za-z_][-A-Za-z0-9_.]*:[A-Za-z_][A-Za-z0-9_.]*$"
SIZE_PATTERN = r"^[1-9][0-9]*(\.[0-9]+)?(Ki|Mi|Gi|Ti|Pi|k|M|G|T|P)$"
_PORT = r"([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
ADDRESS_PATTERN = rf"^{LABEL}(\.{LABEL})*:{_PORT}$|^\[[0-9a-f:]+\]:{_PORT}$"
DIGEST_PATTERN = r"^sha256:[0-9a-f]{64}$"
RUN_ID_PATTERN = r"^[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$"
WORD_PATTERN = r"^[^\x00]*$"
IMAGE_PATTERN = r"^[^\s]*$"
BUCKET_PATTERN = r"^(s3|gs|az)://[a-z0-9][-a-z0-9._]*(/[A-Za-z0-9_=][-A-Za-z0-9_.=]*)*/?$"

PATTERN_HINTS = {
    ADDRESS_PATTERN: (
        "a lower-case host name or IP address, and a port, such as fl.example.org:443 or [2001:db8::1]:443"
    ),
    DIGEST_PATTERN: "sha256: and 64 hexadecimal digits, as `join --check` or `site check` prints them",
    BUCKET_PATTERN: "s3://, gs:// or az://, a bucket, and a prefix of letters, digits and -_.=/",
    LABEL_PATTERN: "lower-case letters, digits and '-', starting and ending with a letter or digit",
    SUBDOMAIN_PATTERN: "lower-case letters, digits, '-' and '.', starting and ending with a letter or digit",
    SERVICE_PATTERN: "lower-case letters, digits and '-', starting with a letter and not ending with '-'",
    HEX_PATTERN: "pairs of lower-case hexadecimal digits",
    ENTRYPOINT_PATTERN: "module:callable, such as digits:build for the function build in digits.py",
    SIZE_PATTERN: "a size with a unit, such as 500Mi or 10Gi",
    RUN_ID_PATTERN: "letters, digits and -_., starting and ending with a letter or digit",
    WORD_PATTERN: "text with no NUL character",
    IMAGE_PATTERN: "an image name with no spaces",
}


def _refuse_a_line(command: Any) -> Any:
    if isinstance(command, str):
        raise ValueError("no shell splits a command; write it as a list, such as [python, train.py]")
    return command


Entrypoint = Annotated[str, Field(pattern=ENTRYPOINT_PATTERN, max_length=256)]
CommandWords = Annotated[
    list[Annotated[str, Field(pattern=WORD_PATTERN, max_length=4096)]],
    Field(min_length=1, max_length=256),
    BeforeValidator(_refuse_a_line),
]
ObjectName = Annotated[str, Field(pattern=SUBDOMAIN_PATTERN, max_length=253)]
ConsortiumName = Annotated[str, Field(pattern=SERVICE_PATTERN, max_length=MAX_CONSORTIUM_NAME_CHARS)]
Size = Annotated[str, Field(pattern=SIZE_PATTERN, max_length=32)]
Image = Annotated[str, Field(pattern=IMAGE_PATTERN, max_length=512)]
FreeForm = dict[str, Any]
JobLabels = dict[str, str] | None
"""A Job's labels default to None, so that the API server fills nothing in.

The first release's operator and plugin would refuse a Federation that has the field.
"""
