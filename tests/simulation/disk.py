"""Real files, with a chance of a crash or a full disk before every system call that changes them.

It also knows what has not been synced, which a power cut may take away.
"""

import errno
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

from tests.simulation.clock import Died, Life

_CALLS = ("mkdir", "link", "replace", "unlink", "rmdir", "fsync", "open", "pwrite")
_SCRATCH_WRITES_AT_RISK = 0.2
"""There are so many writes to scratch files that they would otherwise use up a schedule's crashes."""


class Disk:
    def __init__(self, root, random, before_call, after_replace):
        self._root, self._random = str(root), random
        self._before_call = before_call
        self._after_replace = after_replace
        self._real = {name: getattr(os, name) for name in _CALLS}
        self._opened = {}
        self._synced = set()
        self._new_names = defaultdict(dict)
        """By machine, the paths whose folder has not been synced since they were made."""
        self._unsynced = defaultdict(dict)
        """By machine, the files that were given their final name before their content was synced."""
        self.full = set()
        self._cutting = False

    def installed(self):
        # A process's first call writes a probe, which would give its first schedule more draws than a replay.
        tempfile.gettempdir()
        return patch.multiple(os, **{name: self._intercepted(name) for name in _CALLS})

    def is_durable(self, machine, path):
        path = str(path)
        is_new = any(f"{path}/".startswith(f"{name}/") for name in self._new_names[machine])
        return not is_new and path in self._synced

    def cut_power(self, machine):
        self._cutting = True
        for path in map(Path, self._new_names.pop(machine, ())):
            if self._random.random() < 0.5:
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        for path in self._unsynced.pop(machine, ()):
            self._tear(path)
        self._cutting = False

    def _tear(self, path):
        share = self._random.random()
        if Path(path).is_file():
            os.truncate(path, int(share * Path(path).stat().st_size))

    def _intercepted(self, name):
        real = self._real[name]

        def call(*arguments, **options):
            life = Life.current()
            if life is None or self._cutting:
                return real(*arguments, **options)
            if name == "pwrite":
                return self._write_scratch(life, *arguments)
            if name == "open":
                descriptor = real(*arguments, **options)
                self._opened[descriptor] = str(arguments[0])
                return descriptor
            target = str(self._opened[arguments[0]] if name == "fsync" else arguments[name in _NAMING])
            if life.dead:
                raise Died
            # A seed must not depend on how deep the temporary folder lies.
            if name == "fsync" and not target.startswith(self._root):
                return None
            self._before_call(life, name, target)
            is_file_sync = name == "fsync" and Path(target).is_file()
            if life.dead:
                # A link to a file that was synced before has nothing to lose.
                if is_file_sync and target not in self._synced:
                    self._tear(target)
                raise Died
            if life.machine in self.full and (is_file_sync or name in ("mkdir", "link")):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), target)
            if name == "fsync":
                return self._sync(life.machine, target)
            is_new = name in (*_NAMING, "mkdir") and not os.path.lexists(target)
            real(*arguments, **options)
            if is_new:
                self._new_names[life.machine][target] = None
            if name in _NAMING:
                self._named(life.machine, str(arguments[0]), target)
            if name == "replace":
                self._after_replace(Path(target))
            return None

        return call

    def _write_scratch(self, life, descriptor, data, offset):
        """A full disk may destroy a part of what the write was to replace."""
        if not life.dead and self._random.random() < _SCRATCH_WRITES_AT_RISK:
            self._before_call(life, "pwrite", f"{self._root}/scratch")
        if life.machine in self.full:
            self._real["pwrite"](descriptor, b"\xff" * (len(data) // 2), offset)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._real["pwrite"](descriptor, data, offset)

    def _sync(self, machine, target):
        self._synced.add(target)
        self._unsynced[machine].pop(target, None)
        self._new_names[machine] = {
            n: None for n in self._new_names[machine] if n.rpartition("/")[0] != target
        }

    def _named(self, machine, source, target):
        self._unsynced[machine].pop(target, None)
        self._synced.discard(target)
        if source in self._synced:
            self._synced.add(target)
        else:
            self._unsynced[machine][target] = None


_NAMING = ("link", "replace")
