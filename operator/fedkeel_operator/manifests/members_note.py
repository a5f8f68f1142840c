"""The note on an aggregator's Job that says which members of a consortium that aggregator admits."""

from typing import Self

from fedkeel.spec.schema import GROUP, Federation
from fedkeel.status.history import Record
from fedkeel_operator.manifests.names import Object

MEMBERS_ANNOTATION = f"{GROUP}/members"


class MembersNote(Record):
    """What an aggregator's manifest has taken from the Consortium. It is replaced when that changes."""

    consortium: str
    address: str
    generations: dict[str, int]

    @classmethod
    def of(cls, federation: Federation) -> Self | None:
        """Return the note for a Federation whose members are spelled out, or None if it has no consortium."""
        spec = federation.spec
        if not (spec.consortium and spec.aggregator.external_address):
            return None
        generations = {entry.name: entry.generation for entry in spec.collaborators if entry.external}
        return cls(
            consortium=spec.consortium,
            address=spec.aggregator.external_address,
            generations=dict(sorted(generations.items())),
        )

    @classmethod
    def on(cls, job: Object) -> Self | None:
        """Return a Job's note, if it has one. A note that someone has damaged matches no Federation."""
        text = job["metadata"].get("annotations", {}).get(MEMBERS_ANNOTATION)
        if text is None:
            return None
        try:
            return cls.model_validate_json(text)
        except ValueError:
            return cls(consortium="", address="", generations={})
