"""Every choice of a schedule, drawn from its seed, and the trace of what was chosen."""

import asyncio
import random
from collections import Counter

MAX_SECONDS_TO_NOTICE = 25
_RATES = {
    "drop": (0, 0.02, 0.1),
    "repeat": (0, 0.1, 0.5),
    "impostor": (0, 0.05),
    "aggregator crash": (0, 0.01, 0.04),
    "site crash": (0, 0.002, 0.01),
    "power cut": (0, 0.5),
    "full disk": (0, 0, 0.005),
}
_MAX_OF_A_KIND = 10


class Faults:
    """With no seed there are none. Each schedule has its own mix, and each kind runs out, so runs end."""

    def __init__(self, seed):
        self.random = random.Random(seed or 0)
        self.is_calm = seed is None
        self._rates = {kind: 0 if self.is_calm else self.random.choice(r) for kind, r in _RATES.items()}
        self._left = dict.fromkeys(_RATES, _MAX_OF_A_KIND)
        self.struck = Counter()
        self.trace = []

    def strikes(self, kind, what):
        if not self._left[kind] or self.random.random() >= self._rates[kind]:
            return False
        self._left[kind] -= 1
        self.note(kind, what() if callable(what) else what)
        return True

    def note(self, kind, what):
        self.struck[kind] += 1
        self.tell(f"{kind}: {what}")

    def tell(self, text):
        self.trace.append(f"{asyncio.get_running_loop().time():11.6f}  {text}")

    def delay(self):
        """Mostly milliseconds, and now and then seconds."""
        return 0.01 if self.is_calm else 10 ** (4 * self.random.random() ** 3 - 3) / 2

    def time_to_notice(self):
        return self.random.uniform(0, MAX_SECONDS_TO_NOTICE) if self.random.random() < 0.2 else self.delay()
