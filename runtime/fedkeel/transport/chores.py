"""Spaces out what a process does for each idle connection, so that thousands cost no more than hundreds."""

_CONNECTIONS_AT_FULL_RATE = 500
_connections = 1


def expect_connections(count: int) -> None:
    """Say how many connections this process will hold. Call this before it opens any."""
    global _connections
    _connections = count


def spaced(seconds: int) -> int:
    """Return the interval of a chore that a process with few connections does this often for each."""
    return max(seconds, seconds * _connections // _CONNECTIONS_AT_FULL_RATE)
