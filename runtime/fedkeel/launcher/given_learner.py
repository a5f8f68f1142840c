"""Hands a learner that exists only in the calling program to the local sites.

The learner is pickled into the run's private folder, beside a small module that loads it. That module is the
run's entrypoint, so the sites treat it as any other. Nothing of it reaches the aggregator or the wire.
"""

from dataclasses import dataclass
from pathlib import Path

from fedkeel.pki.credentials import write_private

_MODULE = "given_to_fedkeel_run"
ENTRYPOINT = f"{_MODULE}:learner"
FINGERPRINT_FILE = "learner.sha256"
"""The file in the output folder that says which learner the stored run was made with."""

_SOURCE = """\
# The history has a hash of this file, which therefore names the learner: {fingerprint}
from fedkeel.collaborator.pickled import load_beside

learner = load_beside(__file__)
"""


@dataclass(frozen=True)
class GivenLearner:
    """A pickled learner, and a hash that changes when the learner or what it refers to does."""

    pickled: bytes
    fingerprint: str

    def write(self, folder: Path) -> None:
        """Make `ENTRYPOINT` importable from this folder, which only its owner can read."""
        write_private(folder / f"{_MODULE}.pickle", self.pickled)
        write_private(folder / f"{_MODULE}.py", _SOURCE.format(fingerprint=self.fingerprint).encode())

    def differs_from_that_of(self, output: Path) -> bool:
        """Return whether the run in this folder is known to have been made with another learner."""
        try:
            return (output / FINGERPRINT_FILE).read_bytes().strip() != self.fingerprint.encode()
        except FileNotFoundError:
            return False

    def note_in(self, output: Path) -> None:
        write_private(output / FINGERPRINT_FILE, f"{self.fingerprint}\n".encode())
