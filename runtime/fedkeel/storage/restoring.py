"""Finds the newest whole commit of a store, and checks it. Nothing is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from fedkeel.rounds.workflow import Damage
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage import format_1
from fedkeel.storage.artefacts import read_artefact
from fedkeel.storage.history import DAMAGE, History, parse_record, readable_records, record_name
from fedkeel.storage.records import CommitRecord, Setup, StorageError, read_setup
from fedkeel.storage.store import Store
from fedkeel.tensors.layout import Layout


@dataclass(frozen=True)
class StoredRun:
    """A run, as its newest whole commit has it."""

    record: CommitRecord
    """The commit's record, without its damaged artefacts."""
    round_before: CommitRecord | None
    """The newest commit of an earlier round, which the run would fall back to."""
    spec: FederationSpec
    layout: Layout | None
    contents: Mapping[str, Any]
    """The content of each artefact that is not optional. Its tensors are StoredTensors in the files."""
    history: History
    damage: Damage
    warnings: list[str]


def restore(store: Store, numbers: Sequence[int]) -> StoredRun:
    """Try the commits from the newest down. Raise StorageError if none is whole."""
    problems: list[str] = []
    # The files that the damaged commits offered to the sites, which count as published rounds. A record that
    # cannot be read is assumed to have offered a file of its own.
    offered: set[str] = set()
    for count in range(len(numbers), 0, -1):
        number = numbers[count - 1]
        name = record_name(number)
        try:
            version, record = parse_record(store, number, store.read(name))
        except DAMAGE as error:
            problems.append(f"{name} is damaged ({error})")
            offered.add(name)
            continue
        try:
            loaded = _load(store, record)
        except DAMAGE as error:
            problems.append(f"the data of {name} is damaged ({error})")
            offered.add(_offered_file(record))
            continue
        earlier = numbers[:count]
        abandoned = _abandoned_in_format_1(store, earlier) if version == 1 else record.abandoned
        whole = {name: artefact for name, artefact in record.artefacts.items() if name not in loaded.lost}
        head = record.model_copy(update={"artefacts": whole, "abandoned": [*abandoned, *numbers[count:]]})
        warnings = [f"{problem}; fell back to round {head.progress.round}" for problem in reversed(problems)]
        warnings += [
            f"the {name} is damaged ({why}); the run goes on without it" for name, why in loaded.lost.items()
        ]
        return StoredRun(
            record=head,
            round_before=_round_before(store, earlier, head),
            spec=loaded.spec,
            layout=loaded.layout,
            contents=loaded.contents,
            history=History(store, earlier, head),
            damage=Damage(loaded.lost.keys(), later_rounds=len(offered - {_offered_file(record)})),
            warnings=warnings,
        )
    raise StorageError(
        f"{store.root} holds no whole commit: {problems[0]}; "
        "restore it from a backup, or start again in an empty place"
    )


def stored_setup(store: Store, record: CommitRecord) -> Setup:
    try:
        return read_setup(store.read(record.setup))
    except StorageError as error:
        raise StorageError(f"{store.root}/{record.setup}: {error}") from None


@dataclass(frozen=True)
class _Loaded:
    """The data that one record names."""

    spec: FederationSpec
    layout: Layout | None
    contents: dict[str, Any]
    lost: dict[str, str]
    """By optional artefact, why it cannot be read."""


def _load(store: Store, record: CommitRecord) -> _Loaded:
    setup = stored_setup(store, record)
    try:
        spec = FederationSpec.model_validate(setup.spec)
    except ValidationError:
        # Fail instead of falling back, which would discard work. The checksum held, so this is not damage.
        raise StorageError(f"{store.root} was made with settings unknown here; use a newer fedkeel") from None
    layout = Layout.from_rows(setup.tensors) if setup.tensors else None
    required = {name: artefact for name, artefact in record.artefacts.items() if name not in record.optional}
    contents = {name: read_artefact(store, artefact, layout) for name, artefact in required.items()}
    lost = {}
    for name, artefact in record.artefacts.items():
        try:
            if artefact not in required.values():
                read_artefact(store, artefact, layout)
        except DAMAGE as error:
            lost[name] = str(error)
    return _Loaded(spec, layout, contents, lost)


def _offered_file(record: CommitRecord) -> str:
    return record.artefacts[record.download].file if record.download else ""


def _abandoned_in_format_1(store: Store, numbers: Sequence[int]) -> list[int]:
    newest_first = readable_records(store, numbers[::-1])
    return format_1.abandoned_commits((number, record.progress) for number, record in newest_first)


def _round_before(store: Store, numbers: Sequence[int], head: CommitRecord) -> CommitRecord | None:
    for _, record in readable_records(store, numbers[::-1]):
        if record.progress.round < head.progress.round:
            return record
    return None
