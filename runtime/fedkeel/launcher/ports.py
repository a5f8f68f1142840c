"""Finds a port for a server that starts later, and may restart."""

import socket
import sys
from contextlib import ExitStack

from fedkeel.transport.addresses import bindable


def reserve_port(host: str, port: int, stack: ExitStack) -> int:
    """Reserve a port until `stack` closes, and return it. Raise OSError if it is taken.

    Port 0 finds a free one. The port is held by a socket that is bound but does not listen. Linux hands such
    a port to nobody who asks for a free one, yet lets a server bind it by number. On other systems the port
    is only checked.
    """
    choices = socket.getaddrinfo(bindable(host), port, type=socket.SOCK_STREAM)
    # A name may have addresses of both families. IPv4 has the lower number, and is preferred.
    family, *_, address = min(choices, key=lambda choice: choice[0])
    holder = stack.enter_context(socket.socket(family))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(address)
    found = int(holder.getsockname()[1])
    if sys.platform != "linux":
        holder.close()
    return found
