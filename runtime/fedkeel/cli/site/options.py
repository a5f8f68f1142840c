"""The options by which every `fedkeel site` command finds site.yaml and the site's folders."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from fedkeel.cli.inputs import refuse

_PATH = click.Path(path_type=Path)


def with_paths(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options to a command, which gets them as its argument `paths`."""

    @click.option(
        "--site",
        "site_file",
        type=_PATH,
        default="site.yaml",
        envvar="FEDKEEL_SITE",
        show_default=True,
        show_envvar=True,
        help="The site's own settings.",
    )
    @click.option(
        "--state-dir",
        type=_PATH,
        envvar="FEDKEEL_STATE_DIR",
        show_envvar=True,
        help="In place of stateDir in site.yaml.",
    )
    @click.option(
        "--code",
        type=_PATH,
        envvar="FEDKEEL_CODE",
        show_envvar=True,
        help="The folder to import learners from and to work in, in place of that of site.yaml.",
    )
    @functools.wraps(command)
    def wrapped(site_file: Path, state_dir: Path | None, code: Path | None, **others: Any) -> None:
        from fedkeel.standing.site import Paths

        # Links are not followed, because the kubelet updates a Secret's files by replacing one.
        paths = Paths(site_file.absolute(), state_dir and state_dir.absolute(), code and code.absolute())
        command(paths=paths, **others)

    return wrapped


@contextlib.contextmanager
def refusing_bad_input() -> Iterator[None]:
    from fedkeel.spec.loader import ManifestError

    try:
        yield
    except (ManifestError, ValueError, OSError) as error:
        refuse(error)
