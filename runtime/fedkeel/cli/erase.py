"""`fedkeel erase`: deletes a run from its store."""

import tempfile
from pathlib import Path

import click


@click.command(hidden=True)
@click.argument("store")
def erase(store: str) -> None:
    """Delete the files of the run in a store, and no others. `kubectl fedkeel delete-run` runs this."""
    from fedkeel.storage.records import StorageError
    from fedkeel.storage.store import FOLDERS, is_run_file, open_store

    opened = open_store(store, Path(tempfile.gettempdir()))
    try:
        for folder in FOLDERS:
            for name in filter(is_run_file, opened.names(folder)):
                opened.delete(name)
    except (StorageError, OSError) as error:
        raise click.ClickException(str(error)) from None
