"""Each codec's ratio, error and speed on a million Gaussian float32 values."""

import statistics
import time

import numpy as np

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.spec.compression import Codec
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import TensorInfo

SEEDS = range(9)
INFO = TensorInfo("w", "float32", (1000, 1000))
CODECS = [
    {"codec": "Float16"},
    {"codec": "KC", "clusters": 6},
    {"codec": "STC", "keep": 0.1},
    {"codec": "SKC", "keep": 0.1, "clusters": 6},
    {"codec": "SCR", "threshold": 0.9},
    {"codec": "EDEN", "bits": 4},
]


def measure(codec: TensorCodec, seed: int) -> tuple[float, float, float]:
    values = np.random.default_rng(seed).standard_normal(INFO.size, np.float32)
    started = time.process_time()
    encoded = codec.compress(trained_key(INFO.name, 1), INFO, values)
    decoded = codec.decompress(encoded.envelope)[1](encoded.payload)
    seconds = time.process_time() - started
    error = np.sqrt(np.square(decoded - values).sum(dtype=float) / np.square(values).sum(dtype=float))
    return values.nbytes / len(encoded.payload), error, seconds


if __name__ == "__main__":
    print("| Codec | Ratio | Error | CPU seconds |\n|---|---|---|---|")
    for settings in CODECS:
        codec = TensorCodec(Codec(**settings))
        ratio, error, seconds = map(statistics.median, zip(*(measure(codec, s) for s in SEEDS), strict=True))
        shown = ", ".join(f"{name}: {value}" for name, value in settings.items())
        print(f"| `{shown}` | {ratio:.2f} | {error:.4f} | {seconds:.3f} |")
