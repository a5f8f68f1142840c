"""Loads the manifest that a command was given."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from fedkeel.spec.schema import Federation

BAD_MANIFEST = 2


def load_or_exit(file: Path, exit_code: int = BAD_MANIFEST) -> "Federation":
    from fedkeel.spec.loader import ManifestError, load_federation

    try:
        return load_federation(file)
    except ManifestError as error:
        click.echo(error, err=True)
        sys.exit(exit_code)
