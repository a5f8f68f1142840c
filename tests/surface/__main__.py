"""Adds what is new to released.txt. It never drops an offer, and writes nothing after a break."""

import sys

from tests.surface.listing import PINNED, breaks, surface

current = surface()
if found := breaks(set(PINNED.read_text().splitlines()), current):
    sys.exit("\n".join(found))
PINNED.write_text("".join(f"{line}\n" for line in sorted(current)))
