"""Trains on the digits in several processes, with DDP or FSDP, on GPUs if there is one for each."""

import argparse
import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fedkeel

parser = argparse.ArgumentParser()
parser.add_argument("--fsdp", action="store_true")
parser.add_argument("--mixed-precision", action="store_true")
arguments = parser.parse_args()
has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
if has_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpus else "gloo")
print(f"Training on {device}")

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
if arguments.fsdp:
    wrapped = fully_shard(net, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
else:
    wrapped = nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)

site = fedkeel.connect(initial_model=net.state_dict)
images, labels = load_digits(return_X_y=True)
x = torch.tensor(images[site.index :: site.count] / 16, dtype=torch.float32, device=device)
y = torch.tensor(labels[site.index :: site.count], device=device)
training = TensorDataset(x[100:], y[100:])
sampler = DistributedSampler(training)

for task in site.tasks(keep=[optimizer]):
    net.load_state_dict(task.model)
    if task.kind == "train":
        sampler.set_epoch(task.round)
        for inputs, targets in DataLoader(training, batch_size=16, sampler=sampler):
            if task.aborted:
                break
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=arguments.mixed_precision):
                loss = nn.functional.cross_entropy(wrapped(inputs), targets)
            loss.backward()
            optimizer.step()
        site.finish(fedkeel.Result(model=net.state_dict(), weight=len(training)))
    else:
        with torch.no_grad():
            accuracy = (wrapped(x[:100]).argmax(1) == y[:100]).float().mean()
        site.finish(fedkeel.Result(weight=100, metrics={"accuracy": accuracy}))
dist.destroy_process_group()
