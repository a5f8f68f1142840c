"""numpy learners for the tests that run real processes, locally and as pods. `config` scripts them.

The first release imports this module too, so it may import by name only what that release had.
"""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedkeel
from fedkeel import Learner, Result


class Counter(Learner):
    """Each round adds `step` to the model. The score peaks when the model reaches `peak`."""

    def __init__(self, site):
        self.site, self.config = site, site.config

    def initial_model(self):
        return {"w": np.zeros(self.config.get("size", 3), np.float32), "steps": np.array(0)}

    def train(self, model, task):
        if task.round == self.config.get("holdAt"):
            self.hold(task)
        trained = {"w": model["w"] + self.config.get("step", 1), "steps": model["steps"] + 1}
        return Result(model=trained, weight=self.config.get("weight", 1), metrics={"round": task.round})

    def evaluate(self, model, task):
        return Result(metrics={"loss": abs(model["w"][0] - self.config.get("peak", 0))})

    def hold(self, task):
        """Stay in this task, deaf to aborts, until the test makes the file `go`."""
        gate = Path(self.config["gate"])
        (gate / f"held-{self.site.name}").touch()
        while not (gate / "go").exists():
            time.sleep(0.02)

    def close(self):
        print("the learner was closed")


class Seeded(Counter):
    """Its result depends on the task's seed, and it keeps no state."""

    def train(self, model, task):
        trained = super().train(model, task).model
        noise = np.random.default_rng(task.seed).standard_normal(model["w"].shape, np.float32)
        return Result(model={**trained, "w": trained["w"] * noise})


class Unrepeatable(Counter):
    """No two calls give the same result."""

    def train(self, model, task):
        trained = super().train(model, task).model
        return Result(model={**trained, "w": trained["w"] + np.random.default_rng().random(model["w"].shape)})


class Noisy(Counter):
    """Its result depends on the task's seed, on its own state, and on the order of summing."""

    def train(self, model, task):
        super().train(model, task)
        noise = np.random.default_rng(task.seed).standard_normal(model["w"].shape)
        momentum = 0.9 * task.state.get("momentum", 0) + noise * 10.0**self.site.index
        trained = {"w": model["w"] + momentum, "steps": model["steps"] + 1}
        return Result(model=trained, weight=1 + self.site.index, state={"momentum": momentum})


class Stateful(Counter):
    """Every kind of site state reaches its result. It fails in the rounds that `sitsOut` gives it."""

    def __init__(self, site):
        super().__init__(site)
        self.centre = np.float32(10.0 ** (sum(site.name.encode()) % 3 - 1))

    def initial_model(self):
        w = np.linspace(-1, 1, self.config.get("size", 96), dtype=np.float32)
        model = {"w": w, "own": np.ones(2, np.float32), "steps": np.array(0)}
        if size := self.config.get("frozen"):
            model["frozen"] = np.random.default_rng(0).standard_normal(size, np.float32)
        return model

    def initial_optimizer_state(self):
        return {"w/velocity": np.zeros_like(self.initial_model()["w"])}

    def train(self, model, task):
        if task.round in self.config.get("sitsOut", {}).get(self.site.name, ()):
            raise RuntimeError("sitting this round out")
        if task.round == self.config.get("holdAt"):
            self.hold(task)
        if self.config.get("verbose"):
            print(f"began round {task.round} at {time.time()}")
        time.sleep(self.config.get("seconds", 0))
        noise = np.random.default_rng(task.seed).standard_normal(model["w"].shape, np.float32)
        velocity = 0.9 * task.optimizer_state.get("w/velocity", 0) + self.centre - model["w"] + noise
        count = task.state.get("count", 0) + 1
        w = model["w"] + 0.1 * velocity * model["own"][0] / count
        return Result(
            model=model | {"w": w, "own": model["own"] + noise[:2] / 8, "steps": model["steps"] + 1},
            weight=1 + float(self.centre),
            metrics={"count": count},
            state={"count": count},
            optimizer_state={"w/velocity": velocity},
        )

    def evaluate(self, model, task):
        return Result(metrics={"loss": np.abs(model["w"] * model["own"][1] - self.centre).max()})

    def close(self):
        pass


class Contracting(Counter):
    """It works in float64 and forgets half of the model each round, so no rounding error can grow.

    Its result depends on the task's seed and its own state. It fails in the rounds that `sitsOut` gives it.
    """

    def initial_model(self):
        return {"w": np.linspace(-1, 1, self.config.get("size", 96)), "steps": np.array(0)}

    def train(self, model, task):
        if task.round in self.config.get("sitsOut", {}).get(self.site.name, ()):
            raise RuntimeError("sitting this round out")
        noise = np.random.default_rng(task.seed).uniform(-1, 1, model["w"].shape)
        momentum = task.state.get("momentum", 0) / 2 + noise
        count = task.state.get("count", 0) + 1
        return Result(
            model={"w": model["w"] / 2 + momentum, "steps": model["steps"] + 1},
            weight=sum(self.site.name.encode()) % 7 + 1,
            metrics={"count": count},
            state={"momentum": momentum, "count": count},
        )

    def close(self):
        pass


class Indiscreet(Counter):
    """It fails once, with a patient's number in the message, and has another among its metrics."""

    def train(self, model, task):
        if not hasattr(self, "has_failed"):
            self.has_failed = True
            raise KeyError("patient 4711")
        result = super().train(model, task)
        return Result(model=result.model, metrics={"oldest patient": 104, "youngest patient": np.nan})


class Diverging(Counter):
    """Its loss falls with every round, until at zurich it becomes NaN."""

    def evaluate(self, model, task):
        has_diverged = self.site.name == "zurich" and task.round > 1
        return Result(metrics={"loss": np.nan if has_diverged else -task.round})


class Tied(Counter):
    def initial_model(self):
        model = super().initial_model()
        return {**model, "twin": model["w"]}

    def train(self, model, task):
        trained = super().train(model, task).model
        return Result(model={**trained, "twin": trained["w"]})


class Unscored(Stateful):
    evaluate = Learner.evaluate


class Awkward(Counter):
    """Returns views, under names that other systems have taken for their own."""

    def initial_model(self):
        tied = np.arange(12, dtype=np.float32).reshape(3, 4)
        names = ("a/b c", "aggregated", "é 模型", "model", "site:a", "delta")
        return {**dict.fromkeys(names, tied), "t": tied.T, "slice": tied[::2, 1:], "empty": tied[:0]}

    def train(self, model, task):
        return Result(model={name: (tensor.T + 1).T[::-1][::-1] for name, tensor in model.items()})

    def evaluate(self, model, task):
        return Result()


class Huge(Learner):
    """`bytes` in one tensor, beside a small one. It works in place, to spare the machine's memory."""

    def __init__(self, site):
        self.site = site

    def initial_model(self):
        return {"big": np.zeros(self.site.config["bytes"] // 4, np.float32), "after": np.zeros(3)}

    def train(self, model, task):
        for tensor in model.values():
            tensor += 1 + self.site.index
            tensor[-1] += 1
        return Result(model=model)


class SlowToClose(Counter):
    def close(self):
        Path("closing").touch()
        while not Path("go").exists():
            time.sleep(0.02)


class Faulty(Counter):
    def train(self, model, task):
        match self.config.get("fault"):
            case "raise":
                raise KeyError("no column [bold]age[/bold]")
            case "exit":
                raise SystemExit(3)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "kill the site":
                os.kill(os.getppid(), signal.SIGKILL)
                os._exit(1)
            case "nan":
                return Result(model={**model, "w": model["w"] * np.nan})
            case "once" if not (marker := self.site.cache_dir / "failed").exists():
                marker.touch()
                raise OSError("a passing fault")
        return super().train(model, task)


class Scripted(Learner):
    """Round r adds `deltas[r - 1]` to the model. Every model that it scores is saved."""

    def __init__(self, site):
        self.deltas = site.config["deltas"]

    def initial_model(self):
        return {name: np.zeros(np.shape(delta), np.float32) for name, delta in self.deltas[0].items()}

    def train(self, model, task):
        return Result(model={n: model[n] + np.float32(d) for n, d in self.deltas[task.round - 1].items()})

    def evaluate(self, model, task):
        np.savez(f"model-{task.round}.npz", **model)
        return Result()


class Straggler(Counter):
    """Trains until it is aborted, or, with `waitsFor`, until that other site has begun the round."""

    def train(self, model, task):
        Path(f"{self.site.name}-in-{task.round}").write_text(str(task.state))
        other = Path(f"{self.config.get('waitsFor')}-in-{task.round}")
        while not task.aborted and not other.exists():
            time.sleep(0.02)
        return replace(super().train(model, task), state={"round": task.round})


class Summing(Counter):
    """Its optimizer's state is the sum of its steps."""

    def initial_optimizer_state(self):
        return {"sum": np.array(-1.0)}

    def train(self, model, task):
        before = task.optimizer_state.get("sum", np.array(0.0))
        after = {"sum": before + self.config["step"]}
        return replace(super().train(model, task), metrics={"sum": before}, optimizer_state=after)


class Forgetful(Learner):
    def __init__(self, site):
        pass

    def initial_model(self):
        return {}

    def train(self, model, task):
        pass


class Modelless(Counter):
    def initial_model(self):
        raise NotImplementedError


class Echo(Learner):
    """Reports what it was told, as metrics. It does not evaluate."""

    def __init__(self, site):
        self.site = site

    def initial_model(self):
        return {"w": np.zeros(1)}

    def train(self, model, task):
        told = {name: getattr(self.site, name) for name in ("index", "count", "seed")}
        return Result(model=model, metrics={**told, **self.site.config, "rate": task.learning_rate})


def add_history(model, updates, state, round):
    """A custom rule: the first site's model, plus the sum of all round numbers so far."""
    state["sum"] = state.get("sum", 0) + round
    return {**updates[0].tensors, "w": updates[0].tensors["w"] + state["sum"]}


class Answering(Learner):
    """Its sums depend on the question, the task's seed, its own state and the order of adding.

    It fails in the rounds that `sitsOut` gives it.
    """

    def __init__(self, site):
        self.site, self.config = site, site.config
        self.scale = 10.0 ** (4 * (sum(site.name.encode()) % 3 - 1))

    hold = Counter.hold

    def answer(self, question, task):
        if task.round in self.config.get("sitsOut", {}).get(self.site.name, ()):
            raise RuntimeError("sitting this round out")
        if task.round == self.config.get("holdAt"):
            self.hold(task)
        count = task.state.get("count", 0) + 1
        noise = np.random.default_rng(task.seed).standard_normal(question["point"].shape)
        sums = {"pull": self.scale * (noise - question["point"]) / count, "large": 2**60 + count}
        return Result(sums=sums, weight=2, metrics={"count": count}, state={"count": count})


def explore(round):
    """A workflow whose questions grow, and whose result depends on every total and on its own state."""
    point = round.state.get("point", np.zeros(0))
    if round.number:
        point = point + round.totals["pull"] / 10**4
        round.state.setdefault("large", []).append(round.totals["large"] - len(round.sites) * 2**60)
    if round.number == round.config.get("questions", 3):
        return fedkeel.Finish({"point": point, "large": round.state["large"]})
    round.state["point"] = np.append(point, np.ones(20))
    return fedkeel.Ask({"point": round.state["point"], "label": f"question {round.number + 1}"})


class Tabled(Counter):
    """Has made-up tables, and trains from the pooled mean of a column."""

    def __init__(self, site):
        super().__init__(site)
        self.table_seed = sum(site.name.encode())

    def table(self, offset=0):
        random = np.random.default_rng(self.table_seed + offset)
        x = random.normal(size=60)
        return {"x": x, "kind": random.choice(["p", "q"], 60), "ill": x + random.normal(size=60) > 0}

    def test_table(self):
        return self.table(offset=1)

    def train(self, model, task):
        model["w"] += task.statistics["x"]["mean"]
        return super().train(model, task)
