"""Applies the settings that name a file's columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedkeel import notices
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable, column_key


@dataclass(frozen=True)
class Column:
    """One of a file's columns, as the settings want it."""

    place: int
    name: str
    is_text: bool
    """Whether `textColumns` lists it, by its old name or its new one."""


def name_columns(names: Sequence[str], settings: Settings, path: str) -> list[Column]:
    """Apply `rename` and `textColumns` to a file's names, and leave out the columns that have none."""
    new_names = {column_key(old): new.strip() for old, new in settings.rename.items()}
    text_keys = set(map(column_key, settings.text_columns))
    columns: dict[str, Column] = {}
    for place, old in enumerate(names):
        name = new_names.get(column_key(old), old.strip())
        key = column_key(name)
        if not name:
            continue
        if key in columns:
            first = columns[key].place
            fix = "change config.rename"
            if column_key(names[first]) == column_key(old):
                fix = "change one in config.header" if settings.header else "change one in the file"
            raise BadTable(f"columns {first + 1} and {place + 1} have the same name; {fix}")
        columns[key] = Column(place, name, is_text=key in text_keys or column_key(old) in text_keys)
    if not columns:
        raise BadTable("none of its columns has a name; change config.header or config.rename")
    known = {*columns, *map(column_key, names)}
    for old, new in settings.rename.items():
        if column_key(old) not in known and column_key(new) not in known:
            notices.give(f'{path} has no column "{old}", which config.rename names')
    for name in settings.text_columns:
        if column_key(name) not in known:
            notices.give(f'{path} has no column "{name}", which config.textColumns names')
    return list(columns.values())
