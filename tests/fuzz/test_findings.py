import random
from pathlib import Path

from tests.fuzz.targets import decode, seeds


def test_the_seeds_are_valid():
    assert all(map(decode, seeds()))


def test_findings_and_altered_seeds_are_refused_or_decoded_whole():
    chance, inputs = (
        random.Random(0),
        [path.read_bytes() for path in Path(__file__).parent.glob("findings/*")],
    )
    for seed in seeds():
        for place in chance.choices(range(min(len(seed), 400)), k=20):
            inputs.append(seed[:place] + chance.randbytes(chance.randint(0, 2)) + seed[place + 1 :])
    assert set(map(decode, inputs)) == {True, False}
