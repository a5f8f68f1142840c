"""The keys of a site's config that say how its table is read."""

import difflib
import io
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator
from pydantic.alias_generators import to_camel

from fedkeel import notices
from fedkeel.tables.names import BadTable


class Settings(BaseModel):
    """How one site's files are read. Each description completes the sentence "It must be ..."."""

    model_config = ConfigDict(alias_generator=to_camel, frozen=True, coerce_numbers_to_str=True)

    file: str = Field(min_length=1, description="the path of a CSV or Parquet file")
    test_file: str | None = Field(None, min_length=1, description="the path of a CSV or Parquet file")
    test_fraction: float | None = Field(None, gt=0, lt=1, description="a number above 0 and below 1")
    missing: list[str] = Field([], description='a list of texts and numbers, such as ["?", -9]')
    decimal: Literal[".", ","] = Field(".", description='"." or ","')
    thousands: Literal[".", ",", " ", "'", "\u2019"] | None = Field(
        None, description="a point, a comma, a space or an apostrophe"
    )
    separator: str | None = Field(None, pattern=r'^[^"\r\n\x00]$', description='one character, such as ";"')
    encoding: str = Field("utf-8", description="an encoding, such as utf-8, windows-1252, latin-1 or utf-16")
    date_format: str | None = Field(None, pattern="%[mbBj]", description='a format such as "%d.%m.%Y"')
    header: list[str] | None = Field(None, min_length=1, description="the list of the columns' names")
    rename: dict[str, str] = Field({}, description="a mapping of old names to new ones, such as {Alter: age}")
    text_columns: list[str] = Field([], description="a list of columns' names")

    @field_validator("missing", "text_columns", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @field_validator("encoding")
    @classmethod
    def _encoding_is_known(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError as error:
            raise ValueError from error
        return encoding

    @field_validator("date_format")
    @classmethod
    def _format_can_be_read(cls, date_format: str) -> str:
        try:
            datetime.strptime(datetime(2024, 1, 2, tzinfo=UTC).strftime(date_format), date_format)
        except re.error as error:
            raise ValueError from error
        return date_format


_EXPECTED = {to_camel(name): field.description for name, field in Settings.model_fields.items()}


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Check the reader's keys in a site's config. The other keys belong to the user's own learner."""
    _notice_near_misses(config)
    # With null, one site takes back what `learner.config` sets for all.
    given = {key: value for key, value in config.items() if key in _EXPECTED and value is not None}
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        raise BadTable(_describe(error)) from None
    if settings.test_file is not None and settings.test_fraction is not None:
        raise BadTable("config has both testFile and testFraction; remove one, or set it to null")
    if settings.thousands == settings.decimal:
        raise BadTable(f'config.thousands and config.decimal are both "{settings.decimal}"; change one')
    if not all(name.strip() for name in settings.rename.values()):
        raise BadTable("config.rename has an empty name; give the column a name")
    if "%y" in (settings.date_format or ""):
        notices.give(
            "with %y in config.dateFormat, the years 00 to 68 are read as 2000 to 2068, even of a birth"
        )
    return settings


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    key = str(first["loc"][0])
    if first["type"] == "missing":
        return f"config.{key} is not set; set it to {_EXPECTED[key]}"
    message = f"config.{key} must be {_EXPECTED[key]}"
    if isinstance(first["input"], bool) or first["input"] is None:
        message += "; put quotes round words such as true and null"
    return message


def _notice_near_misses(config: Mapping[str, Any]) -> None:
    ours = {key.lower(): key for key in _EXPECTED}
    for key in config:
        near = difflib.get_close_matches(str(key).lower(), ours, n=1, cutoff=0.85)
        if near and ours[near[0]] not in config:
            notices.give(f"the table reader ignores config.{key}; did you mean {ours[near[0]]}?")
