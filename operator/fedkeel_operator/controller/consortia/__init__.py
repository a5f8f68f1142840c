"""The operator's part in a consortium. docs/consortium-design.md explains the whole.

A Consortium has a worker of its own, whose pass (`reconcile`) keeps the roster, runs the gateway and
sends it the directory. A Federation's pass asks `lineup` for its sites. Both work everything out from
the cluster, so neither has to wait for the other after a restart. All that they share in memory is the
last attendance of each gateway.
"""

from fedkeel.consortium.messages import Attendance

Attendances = dict[tuple[str, str], Attendance]
"""What each gateway has last reported, by the namespace and the name of its Consortium."""


class Blocked(Exception):
    """A consortium or one of its runs cannot go on until someone acts. The message says how."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
