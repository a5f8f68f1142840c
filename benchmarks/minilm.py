"""Fine-tunes every weight of all-MiniLM-L6-v2 on two sites with FedAvg, and records the models of each round.

The task is the model's own: match the first paragraph of a docstring with the rest of it, among the others in
the batch. The docstrings are those of Python's standard library. Each site has half of them, and starts each
round with a new AdamW. A bfloat16 model is trained in float32, and rounded when the site sends it.
"""

import ast
import random
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file
from transformers import AutoModel, AutoTokenizer

from replay import DTYPES, SITES, global_file, site_file

NAME = "sentence-transformers/all-MiniLM-L6-v2"
LEARNING_RATE = 2e-5
BATCH_PAIRS = 8
MAX_TOKENS = 32
_SIMILARITY_SCALE = 20

Pair = tuple[str, str]
Model = dict[str, np.ndarray]


def docstring_pairs() -> Iterator[Pair]:
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                summary, _, rest = (ast.get_docstring(node) or "").partition("\n\n")
                if rest:
                    yield summary, rest


def batches(pairs: list[Pair], seed: int) -> Iterator[list[Pair]]:
    draws = random.Random(seed)
    while True:
        yield draws.sample(pairs, BATCH_PAIRS)


class Trainer:
    """Holds the network, which both sites train in turn."""

    def __init__(self) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(NAME)
        self._network = AutoModel.from_pretrained(NAME, dtype=torch.float32).train()

    def model(self, dtype: np.dtype) -> Model:
        return {name: tensor.numpy().astype(dtype) for name, tensor in self._network.state_dict().items()}

    def train(self, model: Model, batches: Iterator[list[Pair]]) -> None:
        self._network.load_state_dict({name: torch.tensor(t.astype(np.float32)) for name, t in model.items()})
        optimizer = torch.optim.AdamW(self._network.parameters(), LEARNING_RATE, fused=True)
        for batch in batches:
            summaries, rests = zip(*batch, strict=True)
            first, second = self._embed([*summaries, *rests]).chunk(2)
            scores = _SIMILARITY_SCALE * first @ second.T
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, torch.arange(len(batch))).backward()
            optimizer.step()

    def _embed(self, texts: list[str]) -> torch.Tensor:
        tokens = self._tokenizer(
            texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="pt"
        )
        states = self._network(**tokens).last_hidden_state
        return torch.nn.functional.normalize((states * tokens["attention_mask"].unsqueeze(-1)).sum(1))


def record(folder: Path, dtype_name: str, rounds: int, steps: int) -> None:
    torch.manual_seed(0)
    dtype = DTYPES[dtype_name]
    trainer = Trainer()
    pairs = list(docstring_pairs())
    data = [batches(pairs[site::SITES], seed=site) for site in range(SITES)]
    folder.mkdir(parents=True, exist_ok=True)
    model = trainer.model(dtype)
    save_file(model, global_file(folder, 0))
    for round in range(1, rounds + 1):
        updates = []
        for site in range(SITES):
            trainer.train(model, islice(data[site], steps))
            updates.append(trainer.model(dtype))
            save_file(updates[-1], site_file(folder, round, site))
        model = {name: np.mean([u[name].astype(float) for u in updates], 0).astype(dtype) for name in model}
        save_file(model, global_file(folder, round))
