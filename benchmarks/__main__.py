"""`python -m benchmarks [NAME ...]`: each benchmark in a process of its own."""

import subprocess
import sys

USUAL = [
    "headline",
    "optim",
    "staged",
    "narrow",
    "accuracy",
    "plain",
    "resources",
    "fuse",
    "recipes",
    "average",
    "irregular",
    "host",
    "backward",
    "checkpoint",
    "shard",
    "muon",
]

for name in sys.argv[1:] or USUAL:
    print(f"\n## {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
