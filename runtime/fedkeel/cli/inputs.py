"""Options and helpers that the commands share for reading their input, and for refusing it."""

import re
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
"""This type makes a path absolute, for commands whose processes change their working folder."""


def _parse_overrides(_: click.Context, __: click.Parameter, texts: Sequence[str]) -> "list[Override]":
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
    callback=_parse_overrides,
    help="Change a field under spec, as in learner.learningRate=0.1. May be repeated.",
)


def host_and_port(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, int] | None:
    if text is None:
        return None
    found = re.fullmatch(r"(?:([-\w.]+)|\[([0-9a-fA-F.]*:[0-9a-fA-F:.]+)\]):([0-9]{1,5})", text, re.ASCII)
    if not found or int(found[3]) > 65535:
        raise click.BadParameter(
            "write a name or an IP address, and a port, such as 0.0.0.0:7443 or [::]:7443"
        )
    return found[1] or found[2], int(found[3])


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
    """Print the reason, and exit with the code for bad input."""
    click.echo(f"Error: {reason}", err=True)
    sys.exit(BAD_INPUT)


def require_packages(purpose: str, extra: str, *packages: str) -> None:
    """Refuse to go on unless the packages are installed. They belong to fedkeel's optional `extra`."""
    missing = [name for name in packages if not find_spec(name)]
    if missing:
        refuse(f"{purpose} needs fedkeel's {extra} extra; run: pip install {' '.join(missing)}")
