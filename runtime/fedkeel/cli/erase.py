"""`fedkeel erase`: deletes a run from its store."""

import tempfile
from pathlib import Path

import click


@click.command(hidden=True)
@click.argument("store")
def erase(store: str) -> None:
    """Delete the files of the run in a store, and no others. `kubectl fedkeel delete-run` runs this."""
    from fedkeel.storage.records import StorageError
    from fedkeel.storage.store import KINDS, is_of_a_run, open_store

    folder = open_store(store, Path(tempfile.gettempdir()))
    try:
        for kind in KINDS:
            for name in filter(is_of_a_run, folder.names(kind)):
                folder.delete(name)
    except (StorageError, OSError) as error:
        raise click.ClickException(str(error)) from None
