"""Trains the digits example under each codec, and counts every byte that the history records."""

from statistics import mean

import yaml

from runs import example, history

SEEDS = (42, 43, 44)
SPARSE = {"codec": "STC", "keep": 0.05}
SETTINGS = [
    {},
    {"upload": {"codec": "Float16"}},
    {"upload": {"codec": "SCR", "threshold": 0.7}},
    {"upload": {"codec": "KC"}},
    {"upload": {"codec": "EDEN", "bits": 1}},
    {"upload": {"codec": "SKC"}},
    {"upload": {"codec": "STC", "keep": 0.03}},
    {"upload": SPARSE},
    {"upload": SPARSE, "errorFeedback": False},
    {"upload": SPARSE, "download": {"codec": "STC"}},
]


def measure(compression: dict, seed: int) -> tuple[int, int, float]:
    manifest = example("digits")
    manifest["spec"] |= {"compression": compression, "seed": seed}
    lines = history(manifest, "digits", "--workers=2")
    up, down = (sum(line[name] for line in lines) for name in ("bytesUp", "bytesDown"))
    return up, down, lines[-1]["evaluate"]["accuracy"]


if __name__ == "__main__":
    print("| `compression` | kB up | Times fewer | kB down | Accuracy, by seed |\n|---|---|---|---|---|")
    lossless = None
    for compression in SETTINGS:
        ups, downs, accuracies = zip(*(measure(compression, seed) for seed in SEEDS), strict=True)
        lossless = lossless or mean(ups)
        shown = yaml.safe_dump(compression, default_flow_style=True, sort_keys=False, width=200).strip()
        sizes = f"{mean(ups) / 1000:,.0f} | {lossless / mean(ups):.1f} | {mean(downs) / 1000:,.0f}"
        print(f"| `{shown}` | {sizes} | {', '.join(f'{a:.3f}' for a in accuracies)} |", flush=True)
