"""The arguments and the environment with which a site starts the user's command."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

_REFERENCE = re.compile(r"\$\$(?=\()|\$\((\w+)\)")
"""$(NAME), or the $$ of a $$(NAME) that is to stay text."""


class Command:
    """The user's command, made ready for one site."""

    def __init__(
        self, words: Sequence[str], *, site: str, index: int, count: int, variables: Mapping[str, str] = {}
    ) -> None:
        self.environment = {
            # The script's prints have to reach the log before its process is killed.
            "PYTHONUNBUFFERED": "1",
            **os.environ,
            # `python` and `torchrun` are those beside fedkeel, even if its environment is not activated.
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
            "FEDKEEL_SITE": site,
            "FEDKEEL_SITE_INDEX": str(index),
            "FEDKEEL_SITE_COUNT": str(count),
            **variables,
        }
        self.arguments = [_REFERENCE.sub(self._expand, word) for word in words]

    def _expand(self, reference: re.Match[str]) -> str:
        """Return a variable's value. As in Kubernetes, a reference to an unknown one stays as it is."""
        name = reference[1]
        if name is None:
            return "$"
        return self.environment.get(name, reference[0])
