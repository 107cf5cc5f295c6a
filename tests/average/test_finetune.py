import re
import runpy
from pathlib import Path

import transformers

DEMO = Path(__file__).parents[2] / "examples" / "finetune.py"


def test_the_demo_trains_a_small_model_when_the_download_fails(monkeypatch, capsys):
    def offline(name):
        raise OSError(f"no route to {name}")

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", offline)
    runpy.run_path(str(DEMO))["main"](["--steps", "10"])
    output = capsys.readouterr().out
    assert "distilbert/distilgpt2 could not be downloaded" in output
    assert "equals the uninterrupted one bit for bit" in output
    before, live, averaged = (
        float(line.split()[-1]) for line in output.splitlines() if line.startswith("Held-out")
    )
    assert live < averaged < before
    plain, _, ours, smaller, smallest = map(float, re.findall(r"(\S+) bytes a parameter", output))
    assert plain == ours == 16 and smaller < 10.5 and smallest < 5
