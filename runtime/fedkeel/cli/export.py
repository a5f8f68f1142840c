import sys
import tempfile
from pathlib import Path

import click

from fedkeel.cli.inputs import warn


@click.command(hidden=True)
@click.argument("store")
def export(store: str) -> None:
    """Write a store's result files to standard output as a tar archive. `kubectl fedkeel fetch` runs this."""
    from fedkeel.storage.commits import CommitLog
    from fedkeel.storage.records import StorageError
    from fedkeel.storage.results import write_archive
    from fedkeel.storage.store import open_store

    folder = open_store(store, Path(tempfile.gettempdir()))
    try:
        run = CommitLog(folder).open()
        if run is None:
            raise click.ClickException("no model has been committed yet")
        for warning in run.warnings:
            warn(warning)
        write_archive(folder, run, sys.stdout.buffer, warn)
    except (StorageError, OSError) as error:
        raise click.ClickException(str(error)) from None
