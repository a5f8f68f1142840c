"""A DDP script for tests/cluster/test_pods.py. Each rank has its own data, and the momentum is site state."""

import os
import time
from pathlib import Path

import torch
import torch.distributed

import fedkeel

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Linear(8, 1)
parallel = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
rows = torch.Generator().manual_seed(int(os.environ["RANK"]))
x = torch.randn(32, 8, generator=rows)
y = x.sum(dim=1, keepdim=True)

site = fedkeel.connect(initial_model=net.state_dict)
for task in site.tasks(keep=[optimizer]):
    if task.kind != "train":
        continue
    net.load_state_dict(task.model)
    for batch in torch.arange(32).split(8):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(x[batch]), y[batch]).backward()
        optimizer.step()
        if task.round in site.config.get("holdAt", ()) and os.environ["RANK"] == "0":
            while not Path(f"/tmp/go-{task.round}").exists():
                print(f"Holding round {task.round}")
                time.sleep(0.5)
    site.finish(fedkeel.Result(model=net.state_dict(), weight=32 * torch.distributed.get_world_size()))
torch.distributed.destroy_process_group()
