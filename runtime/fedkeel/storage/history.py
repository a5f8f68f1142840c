"""Reads a store's commit records as a stream, so that a long run takes no more memory than a short one."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedkeel.status.history import HistoryLine
from fedkeel.storage.records import CommitRecord, StorageError, read_commit
from fedkeel.storage.store import Store

DAMAGE = (ValueError, FileNotFoundError)
"""What reading a damaged or missing file raises."""

_RECORD = re.compile(r"commits/(\d{1,18})\.json")


def record_name(number: int) -> str:
    return f"commits/{number:08d}.json"


def record_numbers(store: Store) -> Sequence[int]:
    """The numbers of all records in rising order. They take eight bytes each."""
    matches = map(_RECORD.fullmatch, store.scan("commits"))
    numbers = np.fromiter((int(found[1]) for found in matches if found), np.int64)
    numbers.sort()
    return numbers.data


def parse_record(store: Store, number: int, content: bytes) -> tuple[int, CommitRecord]:
    """As `read_commit`, with the file's name in a StorageError."""
    try:
        return read_commit(content)
    except StorageError as error:
        raise StorageError(f"{store.root}/{record_name(number)}: {error}") from None


def readable_records(store: Store, numbers: Sequence[int]) -> Iterator[tuple[int, CommitRecord]]:
    """Yield these records in the order given, each with its number. Damaged ones are passed over."""
    contents = store.read_each(map(record_name, numbers))
    for number, content in zip(numbers, contents, strict=True):
        if content is None:
            continue
        try:
            _, record = parse_record(store, number, content)
        except DAMAGE:
            continue
        yield number, record


class DatedLine(NamedTuple):
    """A finished history line, with the number and the time of the first commit that has it."""

    line: HistoryLine
    commit: int
    time: float


class History:
    """The finished history lines up to one commit. Each call of `lines` reads them from the store anew."""

    def __init__(self, store: Store, numbers: Sequence[int], head: CommitRecord) -> None:
        """`numbers` has the commits' numbers in rising order, and ends with the number of `head`."""
        self._store = store
        self._numbers = numbers
        self._abandoned = set(head.abandoned)
        last = head.progress.last_finished
        self.last_round = last.round if last else -1

    def lines(self, warn: Callable[[str], None] = lambda _: None) -> Iterator[HistoryLine]:
        found = 0
        for dated in self.dated_lines():
            found += 1
            yield dated.line
        if found <= self.last_round:
            warn(f"damaged or missing commits have cost the history of {self.last_round + 1 - found} rounds")

    def dated_lines(self) -> Iterator[DatedLine]:
        newest_round = -1
        for number, record in readable_records(self._store, self._numbers):
            if number in self._abandoned:
                continue
            # A record repeats the line before its own, so one damaged record often costs no line.
            for line in (record.progress.previous, record.progress.last_finished):
                if line and line.round > newest_round:
                    newest_round = line.round
                    yield DatedLine(line, number, record.time)
