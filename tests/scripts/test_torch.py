"""Scripts that use torch, in one process and in several."""

import asyncio
import re
import shutil
import sys
import types

import numpy as np
import pytest
import torch

from fedkeel import Task
from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.scripts.models import ScriptModel
from fedkeel.scripts.optimizers import SchedulerWatch
from fedkeel.scripts.seeds import Seeds
from fedkeel.tensors.aliases import aliases_of
from tests.builders import ROOT, assert_identical, wait_until
from tests.scripts.conftest import write_script

MODEL = {"weight": np.zeros((1, 2), np.float32)}
TORCHRUN = ("torchrun", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--standalone", "train.py")
OF_SCRIPTS = ("runtime/fedkeel/scripts/*.py", "runtime/fedkeel/tensors/*.py", "tests/scripts/conftest.py")


async def test_a_script_is_told_of_what_would_make_its_results_wrong(hosted):
    write_script(
        hosted.folder,
        """
        import torch
        net = torch.nn.Linear(2, 1, bias=False)
        kept, unkept = (torch.optim.Adam(net.parameters()) for _ in "ab")
        stateless = torch.optim.SGD(net.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(kept, 1)
        site = fedkeel.connect(net.state_dict)
        for task in site.tasks(keep=[kept, scheduler]):
            if task.round < 5:
                net.load_state_dict(task.model)
            net(torch.ones(2)).backward()
            by_round = {1: [kept, stateless], 2: [kept, stateless, scheduler], 6: []}
            for stepping in by_round.get(task.round, [unkept]):
                stepping.step()
            site.finish(Result(model=net.state_dict()))
        """,
    )
    notices = [(await hosted.train(MODEL, round, state_round=round - 1))[0].notices for round in range(1, 6)]
    assert [len(given) for given in notices] == [0, 0, 0, 1, 2]
    assert "site.tasks(keep=[optimizer, scheduler])" in notices[-1][0]
    assert "without reading task.model" in notices[-1][1]
    idle, _ = await hosted.train(MODEL, 6)
    assert "has taken no step" in idle.notices[-1]
    scored, _ = await hosted.do(Kind.EVALUATE, MODEL)
    assert "takes steps in a task that evaluates" in scored.notices[-1]
    scored, _ = await hosted.do(Kind.EVALUATE, MODEL, 2)
    assert "scheduler steps in a task that evaluates" in scored.notices[-1]


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_scheduler_has_to_be_kept_with_its_optimizer(is_kept):
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    watch = SchedulerWatch([optimizer, scheduler] if is_kept else [optimizer])
    watch.begin()
    assert any("keep=[optimizer, scheduler]" in notice for notice in watch.notices("train")) != is_kept


@pytest.fixture
def without_opacus(monkeypatch):
    """Nothing is seeded beside Opacus, which an earlier test may have imported."""
    monkeypatch.delitem(sys.modules, "opacus", raising=False)


def test_a_repeated_task_does_not_repeat_the_noise_of_opacus(without_opacus, monkeypatch):
    seeds = Seeds([])

    def noise():
        seeds.follow(Task(round=1))
        return torch.randn(4).tolist()

    assert noise() == noise()
    monkeypatch.setitem(sys.modules, "opacus", types.ModuleType("opacus"))
    assert noise() != noise()


def test_a_loader_with_its_own_generator_shuffles_alike_after_a_restart(without_opacus):
    """Under `accelerate launch`, every shuffling loader has one."""

    def orders_in(rounds):
        loader = torch.utils.data.DataLoader(range(50), 50, True, generator=torch.Generator().manual_seed(1))
        kept = torch.Generator().manual_seed(2)
        _other_loader = torch.utils.data.DataLoader(range(50), generator=kept)
        seeds = Seeds([kept])
        for round in rounds:
            seeds.follow(Task(round=round))
            assert kept.initial_seed() == 2
            yield next(iter(loader)).tolist()

    first, second = orders_in([1, 2])
    assert first != second
    assert list(orders_in([2])) == [second]


def with_noise(rows):
    return torch.tensor(rows) + torch.rand(())


def with_persistent_workers():
    return torch.utils.data.DataLoader(
        range(9), 9, num_workers=1, persistent_workers=True, collate_fn=with_noise
    )


def with_a_seedable_sampler():
    from accelerate.data_loader import prepare_data_loader

    loader = torch.utils.data.DataLoader(range(50), 50, shuffle=True)
    return prepare_data_loader(loader, num_processes=1, process_index=0, use_seedable_sampler=True)


@pytest.mark.parametrize("make_loader", [with_persistent_workers, with_a_seedable_sampler])
def test_a_loader_that_remembers_its_epochs_gives_the_same_batches_after_a_restart(
    make_loader, without_opacus
):
    def batches_in(rounds):
        torch.manual_seed(0)
        loader = make_loader()
        seeds = Seeds([])
        for round in rounds:
            seeds.follow(Task(round=round, seed=10 * round))
            yield [batch.tolist() for batch in loader]

    first, second = batches_in([1, 2])
    assert first != second
    assert list(batches_in([2])) == [second]


def test_tied_weights_stay_tied_in_copies_as_from_a_gpu():
    """`localTensors` finds the other names of a local tensor by their shared memory."""
    net = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("embedding", "head")})
    net["head"].weight = net["embedding"].weight
    copies = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    initial = ScriptModel(copies, None).initial()
    assert aliases_of(["head.weight", "head.bias"], initial) == {"embedding.weight": "head.weight"}


RANKS = """
import torch, torch.distributed as dist
site = fedkeel.connect(lambda: net.state_dict())
dist.init_process_group("gloo")
rank = dist.get_rank()
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))
optimizer = torch.optim.SGD(net.parameters(), lr=1)
with open("starts", "a") as file: file.write("x")
for task in site.tasks():
    net.load_state_dict(task.model)
    if task.round == 2:
        pathlib.Path("busy").touch()
        while not task.aborted:
            dist.barrier()
        continue
    if rank == 1 and task.round == 4:
        raise ValueError("a bad batch")
    if task.round == 5 + rank:
        os.kill(os.getpid(), 9)
    optimizer.zero_grad()
    net(torch.full((2,), 1.0 + 2 * rank)).backward()
    optimizer.step()
    if rank == 0 or task.round == 1:
        site.finish(Result(model=net.state_dict(), weight=1 + 2 * rank, metrics={"rank": rank, "same": 0.1}))
    dist.barrier()
"""


async def test_ranks_share_one_task_and_one_result_and_stop_together(hosted):
    hosted.command = TORCHRUN
    write_script(hosted.folder, RANKS)
    report, trained = await hosted.train({"weight": np.full((1, 2), 10, np.float32)})
    assert trained["weight"].tolist() == [[8, 8]]
    assert report.metrics == {"rank": 0.75, "same": 0.1}
    assert report.weight == 1
    assert "different weights" in report.notices[0]

    running = asyncio.create_task(hosted.train(MODEL, 2))
    await asyncio.to_thread(wait_until, (hosted.folder / "busy").exists)
    running.cancel()
    await asyncio.wait([running])
    report, _ = await hosted.train(MODEL, 3)
    assert report.metrics == {"rank": 0, "same": 0.1}
    assert (hosted.folder / "starts").read_text() == "xx"

    report, _ = await hosted.train(MODEL, 4)
    assert report.message.startswith("rank 1 on ")
    assert report.exception_type == "ValueError"
    assert 'raise ValueError("a bad batch")' in report.traceback


@pytest.mark.slow(*OF_SCRIPTS)
async def test_a_rank_that_dies_is_named_and_the_group_starts_again(hosted):
    hosted.command = TORCHRUN
    write_script(hosted.folder, RANKS)
    for rank in (0, 1):
        report, _ = await hosted.train(MODEL, 5 + rank)
        assert report.message.startswith(f"rank {rank} on ")
        assert "died" in report.message
    report, _ = await hosted.train(MODEL, 7)
    assert report.outcome is Outcome.OK


FULL_STATE_DICTS = """
import torch, torch.distributed as dist
from torch.distributed.checkpoint.state_dict import *
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
rank = dist.get_rank()
net = fully_shard(torch.nn.Linear(2, 2, bias=False), mesh=dist.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(net.parameters(), lr=1, momentum=0.5)
def whole():
    # This is empty on all ranks but the first.
    return get_model_state_dict(net, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
site = fedkeel.connect(whole)
for task in site.tasks(keep=[optimizer]):
    set_model_state_dict(net, task.model, options=StateDictOptions(full_state_dict=True))
    optimizer.zero_grad()
    net(torch.ones(2)).sum().backward()
    optimizer.step()
    result = Result(model=whole())
    if rank == 1 and task.round == 4:
        sys.exit("out of patience")
    if rank == 0 or task.round != 3:
        site.finish(result)
"""


@pytest.mark.slow(*OF_SCRIPTS)
async def test_fsdp_works_with_full_state_dicts_and_a_rank_that_stays_out_is_named(hosted):
    hosted.command = TORCHRUN
    write_script(hosted.folder, FULL_STATE_DICTS)
    model = {"weight": np.zeros((2, 2), np.float32)}
    for round in (1, 2):
        report, model = await hosted.train(model, round, state_round=round - 1)
        assert report.outcome is Outcome.OK, report
    assert model["weight"].tolist() == [[-2.5, -2.5]] * 2

    report, _ = await hosted.train(model, 3, state_round=2)
    assert report.outcome is Outcome.REFUSED
    assert "call site.finish on every rank" in report.message
    report, _ = await hosted.train(model, 4, state_round=2)
    assert re.match("rank 1 on .* exited while it had work", report.message)
    assert "out of patience" in report.traceback


@pytest.mark.timeout(600)
@pytest.mark.slow("examples/distributed/*", *OF_SCRIPTS)
def test_ddp_fsdp_and_accelerate_agree_and_a_sharded_optimizer_survives_a_restart(new_project):
    def trained(*words, stops=(3,)):
        project = new_project()
        shutil.copy(ROOT / "examples/distributed/train.py", project.folder)
        for rounds in stops:
            said = project.write(None, learner={"command": list(words)}, sites="a", rounds=rounds).run()
            assert "Warning" not in said
        assert project.history()[-1]["evaluate"]["accuracy"] > 0.8
        return project.model()

    ddp = trained(*TORCHRUN)
    fsdp = trained(*TORCHRUN, "--fsdp")
    for name in ddp:
        np.testing.assert_allclose(fsdp[name], ddp[name], atol=1e-5)
    assert_identical(trained(*TORCHRUN, "--fsdp", stops=(1, 3)), fsdp)
    assert_identical(trained("accelerate", "launch", "--multi_gpu", "--num_processes=2", "train.py"), ddp)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.slow("examples/distributed/*", *OF_SCRIPTS)),
        pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")),
    ],
)
def test_a_script_trains_in_mixed_precision(project, device):
    shutil.copy(ROOT / "examples/distributed/train.py", project.folder)
    hiding = ["env", "CUDA_VISIBLE_DEVICES="] if device == "cpu" else []
    command = [*hiding, "torchrun", "--nproc-per-node=1", "train.py", "--mixed-precision"]
    said = project.write(None, learner={"command": command}, sites="a", rounds=3).run(0, "--logs")
    assert f"Training on {device}" in said
    assert project.history()[-1]["evaluate"]["accuracy"] > 0.8
