"""The memory and time that 100 torch sites take with each number of workers, and whether the models agree."""

import contextlib
import json
import threading
import time

import psutil

from fedkeel import Learner, Site
from runs import example, run

SITES, ROUNDS, WORKERS = 100, 10, (1, 2, 4)


def build(site: Site) -> Learner:
    import digits
    import torch
    from sklearn.datasets import load_digits
    from torch.utils.data import DataLoader, TensorDataset

    from fedkeel.learning.partition import dirichlet
    from fedkeel.learning.torch import TorchLearner

    torch.manual_seed(site.seed)
    images, labels = load_digits(return_X_y=True)
    own = dirichlet(labels, site, alpha=0.5)
    data = TensorDataset(torch.Tensor(images[own] / 16).view(-1, 1, 8, 8), torch.tensor(labels[own]))
    loader = DataLoader(data, batch_size=8, shuffle=True)
    loss = torch.nn.functional.cross_entropy
    return TorchLearner(
        digits.network(), loss=loss, optimizer=torch.optim.SGD, train_data=loader, evaluate_data=loader
    )


def watch(peaks: list[int], done: threading.Event) -> None:
    """Resident memory is summed over all processes, so shared libraries count many times."""
    while not done.wait(0.2):
        with contextlib.suppress(psutil.Error):
            peaks.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))


if __name__ == "__main__":
    manifest = example("digits")
    manifest["spec"] |= {"rounds": ROUNDS, "collaborators": [{"name": "site", "replicas": SITES}]}
    manifest["spec"]["learner"]["entrypoint"] = "many_sites:build"
    print("| `--workers` | Peak MiB | Seconds in all | Seconds a round | Same model |\n|---|---|---|---|---|")
    first = None
    for workers in WORKERS:
        peaks, done, started = [], threading.Event(), time.monotonic()
        threading.Thread(target=watch, args=(peaks, done), daemon=True).start()
        with run(manifest, "digits", f"--workers={workers}") as output:
            done.set()
            model, lines = (output / "last.safetensors").read_bytes(), (output / "history.jsonl").read_text()
        first, seconds = first or model, sorted(json.loads(line)["seconds"] for line in lines.splitlines())
        times = f"{time.monotonic() - started:.0f} | {seconds[ROUNDS // 2]:.1f}"
        print(
            f"| {workers} | {max(peaks) / 2**20:,.0f} | {times} | {'yes' if model == first else 'NO'} |",
            flush=True,
        )
