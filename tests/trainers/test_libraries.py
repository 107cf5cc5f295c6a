"""bitsandbytes, torchao, schedulefree and diffusers, with the libraries themselves."""

import functools
import importlib
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, train
from tests.checkpoint.test_finetuning import give_gradients, words
from tests.checkpoint.test_pretrained import TOKENS, assert_same_outputs, export, shake
from tests.checkpoint.test_trainers import output_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def quantized(folder, options):
    import transformers as hf

    config = hf.BitsAndBytesConfig(**options)
    return hf.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_8bit": True},
    ],
    ids=["nested nf4", "fp4", "int8"],
)
def test_qlora_resumes_and_exports(tmp_path, capsys, options):
    import bitsandbytes
    import peft
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    for base in ("base", "other"):
        config = hf.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=19)
        hf.LlamaForCausalLM(config).save_pretrained(tmp_path / base)

    def build(base):
        config = peft.LoraConfig(r=64, target_modules="all-linear")
        model = peft.get_peft_model(quantized(tmp_path / base, options), config).train()
        trainable = [p for p in model.parameters() if p.requires_grad]
        return {"model": model, "optimizer": bitsandbytes.optim.AdamW8bit(trainable)}

    def go(run):
        for _ in range(2):
            run["optimizer"].zero_grad()
            run["model"](input_ids=TOKENS, labels=TOKENS).loss.backward()
            run["optimizer"].step()
        return run["model"]

    go(saved := build("base"))
    ts.save(tmp_path / "whole", saved)
    ts.save(tmp_path / "small", saved, trainable_only=True)
    out = export(capsys, tmp_path / "small")
    adapted = peft.PeftModel.from_pretrained(quantized(tmp_path / "base", options), out).train()
    assert_identical(*(m(input_ids=TOKENS).logits for m in (adapted, saved["model"])))

    go(saved)
    for source, base in (("whole", "other"), ("small", "base")):
        ts.load(tmp_path / source, fresh := build(base))
        assert_identical(go(fresh).state_dict(), saved["model"].state_dict())
    with pytest.raises(ts.TruestepError, match=r"q_proj\.base_layer\.weight: was frozen"):
        ts.load(tmp_path / "small", build("other"))

    ts.save(tmp_path / "plain", {"model": (model := quantized(tmp_path / "base", options))})
    output_of(capsys, "export", tmp_path / "plain", tmp_path / "4 bits")
    assert_same_outputs(type(model).from_pretrained(tmp_path / "4 bits", device_map="cpu"), model)


@pytest.mark.parametrize("name", ["AdamW8bit", "Adam4bit", "AdamWFp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchao_state_resumes_from_either_format(tmp_path, name, dtype):
    import torchao.optim

    def build(kind=getattr(torchao.optim, name)):  # noqa: B008
        model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64)).to(dtype)
        return {"model": model, "optimizer": kind(model.parameters())}

    @torch.compiler.set_stance("force_eager")
    def go(run, steps):
        for step in steps:
            give_gradients(run["model"], step)
            run["optimizer"].step()
        return run["model"].state_dict()

    go(saved := build(), range(2))
    ts.save(tmp_path / "ours", saved)
    torch.save({key: thing.state_dict() for key, thing in saved.items()}, tmp_path / "theirs")
    sources = [tmp_path / "ours", tmp_path / "theirs", torch.load(tmp_path / "theirs")]
    expected = go(saved, [2, 3])
    if (name, dtype) == ("AdamW8bit", torch.float32):  # in a process that never imports torchao
        command = [
            sys.executable,
            "-m",
            "truestep",
            "convert",
            tmp_path / "theirs",
            tmp_path / "new",
        ]
        subprocess.run(command, check=True, timeout=120)
        sources.append(tmp_path / "new")
    for source in sources:
        ts.load(source, fresh := build())
        assert_identical(go(fresh, [2, 3]), expected)
        with pytest.raises(ts.TruestepError, match=r"plain class of AdamW's own package|cast=True"):
            ts.load(source, build(torch.optim.AdamW))


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RAdam", "Reference", "wrapper"])
def test_schedulefree(tmp_path, capsys, name):
    import schedulefree as sf

    def build(model):
        if name == "wrapper":
            return sf.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.05))
        kind = "AdamWScheduleFreeReference" if name == "Reference" else f"{name}ScheduleFree"
        return getattr(sf, kind)(model.parameters(), lr=0.05)

    saved, fresh = make_run(0, 0, build), make_run(1, 0, build)
    saved["optimizer"].train()
    train(saved["model"], saved["optimizer"], range(8))
    ts.save(tmp_path / "run", saved)
    said = output_of(capsys, "export", tmp_path / "run", tmp_path / "out")
    ts.load(tmp_path / "run", fresh)
    for run in (saved, fresh):
        run["optimizer"].eval()
    assert_identical(fresh["model"].state_dict(), saved["model"].state_dict())
    if name in ("Reference", "wrapper"):
        assert "not those for evaluation" in said
    else:
        assert_identical(
            load_file(tmp_path / "out/model.safetensors"), dict(saved["model"].state_dict())
        )


def autoencoder(seed):
    import diffusers

    torch.manual_seed(seed)
    return diffusers.AutoencoderKL(block_out_channels=[8], norm_num_groups=2, latent_channels=3)


def test_diffusers_models_and_their_adapters(tmp_path, capsys):
    import peft

    def assert_same_images(*models):
        images = torch.randn(1, 3, 8, 8)
        assert_identical(*(model(images).sample for model in models))

    saved = autoencoder(0)
    saved.save_pretrained(tmp_path / "theirs", max_shard_size="9KB")
    ts.load(tmp_path / "theirs", {"model": (model := autoencoder(1))})
    ts.save(tmp_path / "ours", {"model": model, "ema": ts.EMA(model)})
    for source, *options in (["theirs"], ["ours"], ["ours", "--averaged"]):
        loaded = type(saved).from_pretrained(export(capsys, tmp_path / source, *options))
        assert_same_images(loaded, saved)

    saved.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "conv1"]))
    ts.save(tmp_path / "lora", {"model": shake(saved)}, trainable_only=True)
    output_of(capsys, "export", tmp_path / "lora", tmp_path / "adapter")
    assert_same_images(peft.PeftModel.from_pretrained(autoencoder(0), tmp_path / "adapter"), saved)


def test_bitsandbytes_state_grows_unless_it_is_codes(tmp_path):
    from bitsandbytes.optim import AdamW, AdamW8bit

    ts.save(tmp_path, saved := words(900, AdamW, 2))
    ts.load(tmp_path, fresh := words(903, AdamW), grow=True)
    old, new = (run["optimizer"].state[run["model"].embed.weight] for run in (saved, fresh))
    for key in ("state1", "state2"):
        assert torch.equal(new[key], torch.cat([old[key], torch.zeros(3, 5)]))
    ts.save(tmp_path, words(900, AdamW8bit, 2))
    with pytest.raises(ts.TruestepError, match=r"embed\.weight: it has grown .*state1"):
        ts.load(tmp_path, words(903, AdamW8bit), grow=True)


@pytest.mark.parametrize("target", [{"state_dtype": "int8"}, None], ids=["int8", "torch"])
@pytest.mark.parametrize("source", ["bitsandbytes.AdamW8bit", "torchao.AdamW8bit"])
def test_other_libraries_8_bit_state_is_converted(tmp_path, source, target):
    library, _, name = source.partition(".")
    theirs = getattr(importlib.import_module(f"{library}.optim"), name)
    ours = torch.optim.AdamW if target is None else functools.partial(ts.optim.AdamW, **target)

    def build(kind):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64))
        return {"model": model, "optimizer": kind(model.parameters(), lr=2e-3, weight_decay=0.1)}

    @torch.compiler.set_stance("force_eager")
    def moved(run, steps):
        before = nn.utils.parameters_to_vector(run["model"].parameters()).detach()
        for step in steps:
            give_gradients(run["model"], step)
            run["optimizer"].step()
        return nn.utils.parameters_to_vector(run["model"].parameters()).detach() - before

    moved(saved := build(theirs), range(4))
    ts.save(tmp_path / "ours", saved)
    torch.save({key: thing.state_dict() for key, thing in saved.items()}, tmp_path / "theirs")
    expected = moved(saved, [4])
    for path in (tmp_path / "ours", tmp_path / "theirs"):
        with pytest.raises(ts.TruestepError, match=f"(?s)state of {library}.*cast=True"):
            ts.load(path, loaded := build(ours))
        ts.load(path, loaded, cast=True)
        assert (moved(loaded, [4]) - expected).norm() < 0.03 * expected.norm()
