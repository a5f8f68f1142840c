"""Finds a port for a server that starts later, and may restart."""

import socket
import sys
from contextlib import ExitStack


def reserve_port(host: str, port: int, stack: ExitStack) -> int:
    """Raise OSError if it is taken; 0 finds one.

    Linux hands out no port that a socket is bound to, yet lets a server bind it too while that socket
    does not listen.
    """
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, port))
    found = int(holder.getsockname()[1])
    if sys.platform != "linux":
        holder.close()
    return found
