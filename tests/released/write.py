"""Write the files in `data/`, with the truestep that is on the path. From the repository's root:

    git archive --prefix=released/ 5d4ca63 src | tar -x -C build
    PYTHONPATH=build/released/src python -m tests.released.write

Run it only with the released source: the files stand for what users have on their disks.
"""

import json
from pathlib import Path

import torch

import truestep as ts
from tests.released import runs

DATA = Path(__file__).parent / "data"


def main():
    expected = {name: runs.built_in_digests(name) for name in runs.BUILT_INS}
    for name, make in runs.RUNS.items():
        run = runs.train(make(), 0)
        ts.save(DATA / name / "checkpoint", run)
        torch.save(run, DATA / name / "objects.pt")
        torch.save({key: part.state_dict() for key, part in run.items()}, DATA / name / "dicts.pt")
        expected[name] = runs.digests(runs.train(run, runs.STEPS))
    lines = [f"{json.dumps(name)}: {json.dumps(found)}" for name, found in expected.items()]
    (DATA / "digests.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
