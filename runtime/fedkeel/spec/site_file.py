"""The schema of site.yaml, in which an external site's own people say what it runs and what it allows."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedkeel import limits
from fedkeel.spec.fields import (
    DIGEST_PATTERN,
    LABEL_PATTERN,
    MAX_NAME_CHARS,
    CommandWords,
    Entrypoint,
    FreeForm,
    Section,
)
from fedkeel.spec.learner import ONE_KIND_OF_CODE
from fedkeel.spec.loader import ManifestError, load, validated
from fedkeel.spec.privacy import Disclosure
from fedkeel.spec.statistics import ColumnName


class RequiredPrivacy(Section):
    """The privacy that a site requires of a federation before it takes part."""

    mode: Literal["Local", "Record"] = "Local"
    """The site has to name Record itself, because that protects less than Local does at the same epsilon."""
    max_epsilon: float = Field(gt=0, allow_inf_nan=False)
    delta: float = Field(1e-5, gt=0, lt=1)
    sample_rate: float | None = Field(None, gt=0, le=1)
    """It replaces the federation's `privacy.sampleRate` at this site."""
    disclose: list[Disclosure] = []
    """What the site lets out if the federation asks for it."""

    @model_validator(mode="after")
    def _fit_the_mode(self) -> Self:
        if self.mode != "Record" and (self.sample_rate or self.disclose):
            raise ValueError("sampleRate and disclose are for mode Record; add mode: Record, or remove them")
        return self


_SiteName = Annotated[str, Field(pattern=LABEL_PATTERN, max_length=MAX_NAME_CHARS)]
_Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
_Round = Annotated[int, Field(ge=1, le=limits.MAX_ROUNDS)]


class Peers(Section):
    """The other sites that a site hides among under secure aggregation."""

    peers: dict[_SiteName, _Digest] = Field({}, max_length=limits.MAX_PEERS)
    """By site, the fingerprint of its signing key. The list may include the site itself."""
    min_peers: int | None = Field(None, ge=1)
    """How many of the other peers each sum has to include. None is all of them."""

    def peers_of(self, site: str) -> dict[str, str]:
        return {peer: pin for peer, pin in self.peers.items() if peer != site}

    def require_peers_enough(self, site: str) -> None:
        others = len(self.peers_of(site))
        if not others and self != type(self)():
            raise ValueError(
                "secureAggregation.peers names no other site; add some, or leave the section as {}"
            )
        if (self.min_peers or 0) > others:
            raise ValueError(f"secureAggregation.minPeers is above the {others} other peers; lower it")


class RequiredMasking(Peers):
    """The secure aggregation that a site requires in one run."""

    study: str = Field("", max_length=MAX_NAME_CHARS)
    """A name that the peers have agreed on, so that their entries for another run do not count here."""
    abandon_round: list[_Round] = []
    """The rounds that the site's owner has agreed to give up. A single one needs no list."""

    @field_validator("abandon_round", mode="before")
    @classmethod
    def _take_one_round(cls, value: Any) -> Any:
        return value if isinstance(value, list) else [value]


class SiteFile(Section):
    """The contents of site.yaml."""

    name: _SiteName
    entrypoint: Entrypoint | None = None
    command: CommandWords | None = None
    config: FreeForm = {}
    state_dir: str = Field("state", min_length=1)
    settings_digest: _Digest | None = None
    metrics: list[str] | None = Field(None, max_length=limits.MAX_METRICS)
    """The names of the metrics that the site may send. None allows all of them."""
    columns: list[ColumnName] | None = Field(None, max_length=limits.MAX_COLUMNS)
    """The columns that statistics and trees may use. None allows all of them."""
    min_count: int | None = Field(None, ge=1, le=limits.MAX_MIN_COUNT)
    """It raises the federation's `statistics.minCount` for this site."""
    allow_gradient_histograms: bool = False
    """Whether a site that sets `min_count` grows trees, although their histograms have smaller counts."""
    privacy: RequiredPrivacy | None = None
    secure_aggregation: RequiredMasking | None = None
    signing_key: str | None = Field(None, min_length=1)
    """The file of the key by which peers know the site. None is a file in the user's configuration folder."""
    proxy: str | None = Field(None, repr=False)
    give_up_after_seconds: float = Field(86_400, gt=0, le=limits.MAX_DEADLINE_SECONDS)

    def missing_digest(self) -> str | None:
        """Return why the site cannot work without a `settingsDigest`, if it has none and needs one.

        The file loads all the same, because `join --check` has to read it to find the digest.
        """
        if self.settings_digest or not (self.secure_aggregation and self.secure_aggregation.peers):
            return None
        return (
            "site.yaml pins peers, so it needs settingsDigest too: other settings could silence "
            "this site, and so expose its peers. `fedkeel join --check` prints the line"
        )

    @model_validator(mode="after")
    def _have_one_kind_of_code(self) -> Self:
        if (self.entrypoint is None) == (self.command is None):
            raise ValueError(ONE_KIND_OF_CODE)
        return self

    @model_validator(mode="after")
    def _have_peers_enough(self) -> Self:
        if self.secure_aggregation:
            self.secure_aggregation.require_peers_enough(self.name)
        return self


def load_site_file(path: Path, warn: Callable[[str], None] = lambda _: None) -> SiteFile:
    def parse(documents: list[Any]) -> SiteFile:
        found = [document for document in documents if document is not None]
        if len(found) != 1:
            raise ManifestError("it has to hold one mapping, with at least name, and entrypoint or command")
        fields = found[0] if isinstance(found[0], dict) else {}
        # A blank field usually takes its default, but for these fields that would silently lift a rule.
        for name in ("metrics", "columns", "minCount", "privacy", "secureAggregation", "settingsDigest"):
            if fields.get(name, "") is None:
                raise ManifestError(
                    f"{name}: it is blank; fill it in, or remove the line to have no such rule"
                )
        masking = fields.get("secureAggregation")
        if isinstance(masking, dict):
            require_well_formed_peers(masking)
        # The usual message for a wrong type would quote the value, which may hold a password.
        if not isinstance(fields.get("proxy"), str | None):
            raise ManifestError("proxy: expected text, such as http://USER:PASSWORD@HOST:PORT")
        return validated(SiteFile, found[0])

    return load(path, parse, warn)


def require_well_formed_peers(masking: dict[str, Any]) -> None:
    """Name the slips of indentation that the schema would pass over, or explain badly."""
    peers = masking.get("peers", {})
    if peers is None:
        raise ManifestError("secureAggregation.peers: it is blank; indent the peers below it, or remove it")
    if isinstance(peers, list):
        raise ManifestError("secureAggregation.peers: it is a list; write NAME: sha256:... with no dashes")
    for name in ("minPeers", "abandonRound"):
        if isinstance(peers, dict) and name in peers:
            raise ManifestError(f"secureAggregation.peers.{name}: it is no site; indent it as far as peers")
