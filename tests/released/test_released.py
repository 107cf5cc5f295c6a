"""What the release of commit 5d4ca63 saved still loads, and its results are still ours."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.released import runs
from tests.released.write import DATA
from tests.sameness import contents, ulps_apart

ROOT = Path(__file__).parents[2]
EXPECTED = json.loads((DATA / "digests.json").read_text())
STOCHASTIC = "adam-stochastic"  # Its random numbers are not the released ones.


def from_pickle(name):
    run = torch.load(DATA / name / "objects.pt", weights_only=False)
    if "ema" in run and name != "pickled-hooks":  # torch pickles an optimizer without its hooks
        run["ema"].attach(run["optimizer"])
    return run


def from_state_dicts(name):
    run = runs.RUNS[name]()
    for key, saved in torch.load(DATA / name / "dicts.pt").items():
        run[key].load_state_dict(saved)
    return run


def from_checkpoint(name):
    run = runs.RUNS[name]()
    ts.load(DATA / name / "checkpoint", run)
    return run


@pytest.mark.parametrize("load", [from_pickle, from_state_dicts, from_checkpoint])
@pytest.mark.parametrize("name", [name for name in runs.RUNS if name != STOCHASTIC])
def test_a_released_run_continues_to_the_released_bits(name, load):
    with torch.random.fork_rng():
        run = runs.train(load(name), runs.STEPS)
    assert runs.digests(run) == EXPECTED[name]
    assert name.startswith(("plain", "pickled")) or ts.explain(run["optimizer"]).fused_fraction == 1


@pytest.mark.parametrize("load", [from_pickle, from_state_dicts, from_checkpoint])
def test_a_released_run_with_stochastic_rounding_continues(load):
    found = []
    for is_random in (True, False):
        with torch.random.fork_rng():
            run = load(STOCHASTIC)
            for group in run["optimizer"].param_groups:
                assert group["stochastic_rounding"]
                group["stochastic_rounding"] = is_random
            found.append(contents(runs.train(run, runs.STEPS, 1)["optimizer"]))
    halves = [key for key, value in found[1].items() if value.dtype == torch.bfloat16]
    assert max(ulps_apart(found[0][key], found[1][key]) for key in halves) == 1


@pytest.mark.parametrize("name", runs.BUILT_INS)
def test_a_built_in_gives_the_released_bits(name):
    assert runs.built_in_digests(name) == EXPECTED[name]


@pytest.mark.slow
def test_all_variants_give_the_bits_of_the_released_source_on_this_machine(tmp_path):
    archive = subprocess.check_output(["git", "archive", "5d4ca63", "src"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    code = (
        "import json, truestep, tests.released.runs as runs;"
        "print(json.dumps([truestep.__file__, runs.all_built_in_digests()]))"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "src")}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    source, released = json.loads(output)
    assert Path(source).is_relative_to(tmp_path)
    assert runs.all_built_in_digests() == released
