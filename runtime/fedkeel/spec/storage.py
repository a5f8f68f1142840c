"""Where a run's results, its sites' state and its first model are kept."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fedkeel import limits
from fedkeel.spec.fields import BUCKET_PATTERN, IS_NEW_RUN, Frozen, ObjectName, Section, Size, cel, unchanged

DEFAULT_STORAGE_SIZE = "10Gi"
BUCKET_SCHEMES = ("s3://", "gs://", "az://")
SCRATCH_LIMIT_VARIABLE = "FEDKEEL_SCRATCH_LIMIT_BYTES"
"""Tells the aggregator how much its scratch files may hold before the kubelet evicts its pod.

It is a variable because an older image would refuse an unknown flag.
"""

_SCHEMES = ("file://", "http://", "https://", *BUCKET_SCHEMES)
_BAD_SCHEME = f"use a path, or a URL that starts with one of {', '.join(_SCHEMES)}"
_ONE_PLACE = "give only one of: size and storageClassName, existingClaim, or url"
_DELETE_NEEDS_OWN_CLAIM = (
    "reclaimPolicy Delete is only for a claim that fedkeel makes, not for existingClaim or url"
)
_FIXED = Frozen(shapes_result=False)
_NEW_SIZE = f"quantity(has(self.storage.size) ? self.storage.size : '{DEFAULT_STORAGE_SIZE}')"
_OLD_SIZE = f"quantity(has(oldSelf.storage.size) ? oldSelf.storage.size : '{DEFAULT_STORAGE_SIZE}')"
STORAGE_RULES = (
    (
        f"{IS_NEW_RUN} || !{_NEW_SIZE}.isLessThan({_OLD_SIZE})",
        "storage.size can grow but not shrink; undo the edit, or change runId too, which starts a new run",
    ),
    (
        f"!({IS_NEW_RUN}) || !has(self.storage.existingClaim) || !({unchanged('storage.existingClaim')})",
        "with a new runId, storage.existingClaim would continue the last run; remove it, or name another",
    ),
)
"""These CEL rules go on the spec. They have no check in Python, because only the API server sees edits."""


class Storage(Section):
    """`spec.storage` says where the run's store is: a new claim, an existing claim or a bucket."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "[has(self.size) || has(self.storageClassName), has(self.existingClaim), has(self.url)]"
                ".filter(given, given).size() <= 1",
                _ONE_PLACE,
            ),
            (
                "self.reclaimPolicy == 'Retain' || !(has(self.existingClaim) || has(self.url))",
                _DELETE_NEEDS_OWN_CLAIM,
            ),
        )
    )

    storage_class_name: Annotated[ObjectName | None, _FIXED] = Field(
        None, description="Default: the cluster's default class."
    )
    # The API server fills in no default, or its rules could never tell whether the user asked for a size.
    size: Size | None = Field(
        None,
        description="Allow for five copies of the model, and three of the server optimizer's state. "
        f"It can grow, if the class allows that. Default: {DEFAULT_STORAGE_SIZE}.",
    )
    scratch_size: Size | None = Field(
        None,
        description="The size of a claim for the aggregator's scratch files, which lasts as long as its pod. "
        "Default: they lie on the node's disk.",
    )
    reclaim_policy: Literal["Retain", "Delete"] = Field(
        "Retain", description="Whether the results claim and the sites' claims go with the Federation."
    )
    existing_claim: Annotated[ObjectName | None, _FIXED] = Field(
        None, description="A claim to use instead of a new one. If it holds an earlier run, that run goes on."
    )
    url: Annotated[str | None, _FIXED] = Field(
        None,
        pattern=BUCKET_PATTERN,
        max_length=512,
        description="An s3://, gs:// or az:// prefix, instead of a claim. A folder for the run is added.",
    )
    secret_name: Annotated[ObjectName | None, _FIXED] = Field(
        None,
        description="A Secret whose keys, such as AWS_ACCESS_KEY_ID, become the aggregator's environment, "
        "for url and initialModel.url. Default: the pod's own identity.",
    )

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        new_claim = self.size or self.storage_class_name
        places = [place for place in (new_claim, self.existing_claim, self.url) if place]
        if len(places) > 1:
            raise ValueError(_ONE_PLACE)
        if self.reclaim_policy == "Delete" and (self.existing_claim or self.url):
            raise ValueError(_DELETE_NEEDS_OWN_CLAIM)
        return self


class StateStorage(Section):
    """`spec.learner.stateStorage` describes the claim in which each site keeps its state."""

    storage_class_name: ObjectName | None = Field(None, description="Default: the cluster's default class.")
    size: Size = Field("1Gi", description="Each claim's size. Allow for three copies of the state.")


class InitialModel(Section):
    """`spec.initialModel` names a file that holds model 0."""

    model_config = ConfigDict(
        json_schema_extra=cel(
            (f"!self.url.contains('://') || {list(_SCHEMES)}.exists(s, self.url.startsWith(s))", _BAD_SCHEME)
        )
    )

    url: str = Field(
        min_length=1,
        max_length=limits.MAX_URL_CHARS,
        description="A safetensors file: an http(s), s3, gs, az or file URL, or a path from the code.",
    )

    @property
    def may_lie_with_the_code(self) -> bool:
        """Whether the URL may be a path relative to the learner's code, which the aggregator then needs."""
        return not self.url.startswith(("/", "file:///", "http://", "https://", *BUCKET_SCHEMES))

    @model_validator(mode="after")
    def _check_scheme(self) -> Self:
        if "://" in self.url and not self.url.startswith(_SCHEMES):
            raise ValueError(_BAD_SCHEME)
        return self
