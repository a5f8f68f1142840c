"""Prints images.lock: the newest versions of the images' dependencies that the tests can work with."""

import json
import re
import subprocess
import sys

TORCH = "torch==2.13.0"
# These differ between torch's builds, and each build pins its own.
OF_TORCH = re.compile(r"torch|triton|nvidia-.*|cuda-.*")


def resolve(extras: str) -> dict[str, str]:
    flags = ["--quiet", "--dry-run", "--ignore-installed", "--report=-"]
    report = subprocess.check_output([sys.executable, "-m", "pip", "install", *flags, TORCH, f".[{extras}]"])
    found = (entry["metadata"] for entry in json.loads(report)["install"] if not entry["is_direct"])
    return {re.sub(r"[-_.]+", "-", package["name"]).lower(): package["version"] for package in found}


in_images = "operator,buckets,torch,privacy,examples,tables,trees"
versions = resolve(f"{in_images},report,flower,lora,tensorboard,dev")
print("# The versions in the images. The tests use the same. `make lock` writes this file.")
for name in sorted(resolve(in_images)):
    if not OF_TORCH.fullmatch(name):
        print(f"{name}=={versions[name]}")
