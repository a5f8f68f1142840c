"""The debugger of `fedkeel run --debug`."""

import bdb

from fedkeel.debugging.folder import DebugFolder


def post_mortem(error: BaseException) -> None:
    """Open the debugger where `error` was raised, if this process is being debugged."""
    folder = DebugFolder.of_this_process()
    if folder is None or folder.quit.exists():
        return
    if isinstance(error, bdb.BdbQuit):
        # The user has quit a debugger of their own choice, such as ipdb.
        folder.quit.touch()
        return
    # Importing pdb takes time, and most processes never need it.
    from fedkeel.debugging.prompt import Debugger

    Debugger(folder).examine(error)
