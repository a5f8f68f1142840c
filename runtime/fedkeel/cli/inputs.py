"""What the commands share in taking their input, and in refusing it."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

if TYPE_CHECKING:
    from fedkeel.spec.overrides import Override
    from fedkeel.spec.schema import Federation

BAD_INPUT = 2
ABSOLUTE_PATH = click.Path(path_type=Path, resolve_path=True)
"""For a command whose processes change their working folder."""


def _parse(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> "list[Override]":
    from fedkeel.spec.overrides import BadOverride, Override

    try:
        return [Override.parse(text) for text in texts]
    except BadOverride as error:
        raise click.BadParameter(str(error)) from None


set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="PATH=VALUE",
    callback=_parse,
    help="Change a field under spec, as in learner.learningRate=0.1. May be repeated.",
)


def load_or_exit(
    file: Path, overrides: "Sequence[Override]" = (), exit_code: int = BAD_INPUT
) -> "Federation":
    from fedkeel.spec.loader import ManifestError, load_federation

    try:
        return load_federation(file, overrides, warn)
    except ManifestError as error:
        click.echo(error, err=True)
        sys.exit(exit_code)


def warn(text: str) -> None:
    click.echo(f"Warning: {text}", err=True)


def refuse(reason: object) -> NoReturn:
    click.echo(f"Error: {reason}", err=True)
    sys.exit(BAD_INPUT)


def require_packages(purpose: str, extra: str, *packages: str) -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        refuse(f"{purpose} needs fedkeel's {extra} extra; run: pip install {' '.join(missing)}")
