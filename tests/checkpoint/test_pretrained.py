"""Files of transformers and peft, judged by their own `save_pretrained` and `from_pretrained`."""

import json

import pytest
import torch
from safetensors.torch import load_file

import truestep as ts
from tests.checkpoint.runs import assert_identical, make_run, train
from tests.checkpoint.test_optimizers import third_party, wrapped
from tests.checkpoint.test_trainers import output_of
from tests.integrations.conftest import _fresh_frameworks  # noqa: F401

SIZES = {
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": 19, "num_key_value_heads": 2}
TOKENS = torch.arange(3, 9)[None]


def language_model(kind, seed):
    import transformers as hf

    torch.manual_seed(seed)
    if kind == "renamed":
        vision = hf.SiglipVisionConfig(**SIZES, image_size=4, patch_size=2)
        text = hf.Qwen2Config(**TEXT)
        model = hf.LlavaForConditionalGeneration(
            hf.LlavaConfig(vision_config=vision, text_config=text)
        )
    elif kind == "merged":  # With more than ten experts, the order of their names matters.
        sizes = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
        model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**TEXT, **sizes))
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT, tie_word_embeddings=kind == "tied"))
    return model.eval()


def shake(model):
    for p in model.parameters():
        if p.requires_grad:
            p.data += torch.randn_like(p) / 5
    return model


def assert_same_outputs(found, expected):
    assert_identical(*(model.eval()(input_ids=TOKENS).logits for model in (found, expected)))


def export(capsys, source, *options):
    output_of(capsys, "export", source, out := source.parent / "out", "--force", *options)
    return out


@pytest.mark.parametrize("kind", ["renamed", "merged", "tied"])
def test_converted_names_are_read_and_written(tmp_path, capsys, kind):
    saved = language_model(kind, 0)
    saved.generation_config.max_new_tokens = 7
    saved.save_pretrained(tmp_path / "theirs")
    output_of(capsys, "convert", tmp_path / "theirs", tmp_path / "converted")
    saved.save_pretrained(tmp_path / "own names", save_original_format=False)
    sources = ["theirs", "own names", "theirs/model.safetensors", "converted"]
    for source in [*(tmp_path / name for name in sources), saved.state_dict()]:
        ts.load(source, {"model": (model := language_model(kind, 1))})
        assert_identical(model.state_dict(), saved.state_dict())

    ema = ts.EMA(language_model(kind, 1))
    ts.load(tmp_path / "theirs", {"ema": ema}, keys={"ema": "model"})
    assert_identical(dict(ema.state_dict()), dict(saved.state_dict()))

    ts.save(tmp_path / "ours", {"model": saved})
    theirs = load_file(tmp_path / "theirs/model.safetensors")
    for source in ("converted", "ours"):
        loaded = type(saved).from_pretrained(out := export(capsys, tmp_path / source))
        assert_same_outputs(loaded, saved)
        assert loaded.generation_config.max_new_tokens == 7
        assert load_file(out / "model.safetensors").keys() - {"lm_head.weight"} <= theirs.keys()


@pytest.mark.parametrize("kind", ["renamed", "merged"])
def test_an_average_gets_what_is_frozen_from_a_converted_file(tmp_path, capsys, kind):
    model = language_model(kind, 0).bfloat16()
    for name, p in model.named_parameters():
        p.requires_grad_("embed" not in name and "down_proj" not in name)
    ema = ts.EMA(model, 0.5, trainable_only=True)
    for _ in range(2):
        shake(model), ema.update()
    model.save_pretrained(tmp_path / "run")
    ts.save(tmp_path / "run/ema", {"ema": ema})
    said = output_of(
        capsys, "export", tmp_path / "run/ema", tmp_path / "out", "--averaged", status=2
    )
    assert "leaves out some of its model" in said

    loaded = type(model).from_pretrained(export(capsys, tmp_path / "run", "--averaged"))
    expected = model.state_dict() | ema.state_dict()
    assert_identical(dict(loaded.state_dict()), {n: t.float() for n, t in expected.items()})


def adapted(name, seed):
    import peft

    lora = {"r": 2, "target_modules": ["q_proj", "down_proj"]}
    configs = {
        "heads": peft.LoraConfig(**lora, modules_to_save=["lm_head"], use_dora=True),
        "embedding": peft.LoraConfig(r=2, target_modules=["embed_tokens", "v_proj"]),
        "tokens": peft.LoraConfig(**lora, trainable_token_indices=[4, 5]),
        "OFT": peft.OFTConfig(r=0, oft_block_size=4, target_modules=["q_proj"]),
        "IA3": peft.IA3Config(),
        "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
    }
    base, config = language_model("plain", 0), configs.get(name, peft.LoraConfig(**lora))
    torch.manual_seed(seed)
    if name == "injected":
        return shake(peft.inject_adapter_in_model(config, base))
    model = peft.get_peft_model(base, config, "mine" if name == "named" else "default")
    if name == "unfrozen":
        base.model.norm.requires_grad_(True)
    return shake(model)


ADAPTERS = ["heads", "embedding", "tokens", "OFT", "IA3", "prompt", "injected", "named", "unfrozen"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_are_read_and_written(tmp_path, capsys, name):
    import peft

    saved = adapted(name, 0)
    ema = ts.EMA(saved, 0.5, trainable_only=True)
    for _ in range(2):
        shake(saved), ema.update()
    ts.save(tmp_path / "ours", {"model": saved, "ema": ema}, trainable_only=True)
    out = export(capsys, tmp_path / "ours")
    assert_same_outputs(peft.PeftModel.from_pretrained(language_model("plain", 0), out), saved)

    sources = [tmp_path / "ours", out]
    if name != "unfrozen":
        state_dict = peft.get_peft_model_state_dict(
            saved, adapter_name=next(iter(saved.peft_config))
        )
        sources[1:1] = [state_dict, out / "adapter_model.safetensors"]
    if name not in ("injected", "unfrozen"):
        saved.save_pretrained(tmp_path / "theirs")
        sources.append(tmp_path / "theirs")
    for source in sources:
        ts.load(source, {"model": (model := adapted(name, 1))})
        assert_same_outputs(model, saved)

    ts.save(sources[-1] / "ema", {"ema": ema})
    sources[-1] = sources[-1].rename(tmp_path / "with its average")
    ema.copy_to_model()
    for source in (sources[0], sources[-1]):
        out = export(capsys, source, "--averaged")
        assert_same_outputs(peft.PeftModel.from_pretrained(language_model("plain", 0), out), saved)


def test_several_adapters_have_a_folder_each(tmp_path, capsys):
    import peft

    def build(seed):
        model = adapted("lora", seed)
        model.add_adapter("style", peft.LoraConfig(r=3, init_lora_weights=False))
        model.set_adapter("style")
        return model

    (saved := build(0)).save_pretrained(tmp_path / "theirs")
    ts.save(tmp_path / "ours", {"model": saved})
    for source in ("theirs", "ours"):
        out = export(capsys, tmp_path / source)
        assert_same_outputs(
            peft.PeftModel.from_pretrained(language_model("plain", 0), out / "style"), saved
        )
        ts.load(out, {"model": (model := build(1))})
        assert_identical(model.state_dict(), saved.state_dict())
    assert "not have the saved adapters style" in str(
        ts.load(out, {"model": adapted("lora", 1)}).report
    )


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_brings_the_vocabulary_that_was_resized_for_it(tmp_path, capsys):
    import peft

    def base():
        model = type(template).from_pretrained(tmp_path / "base")
        model.resize_token_embeddings(23, mean_resizing=False)
        return model

    (template := language_model("plain", 0)).save_pretrained(tmp_path / "base")
    saved = shake(peft.get_peft_model(base(), peft.LoraConfig(r=2)))
    ts.save(tmp_path / "run", {"model": saved})
    assert_same_outputs(
        peft.PeftModel.from_pretrained(base(), export(capsys, tmp_path / "run")), saved
    )


def test_an_adapter_that_peft_computes_is_refused_with_a_way_out(tmp_path, capsys):
    import peft

    config = peft.PromptEncoderConfig(
        num_virtual_tokens=2, encoder_hidden_size=4, task_type="CAUSAL_LM"
    )
    ts.save(tmp_path / "run", {"model": peft.get_peft_model(language_model("plain", 0), config)})
    assert "save_pretrained" in output_of(
        capsys, "export", tmp_path / "run", tmp_path / "out", status=2
    )
    assert not (tmp_path / "out").exists()


def test_a_configuration_that_an_editor_has_saved(tmp_path, capsys):
    (saved := language_model("renamed", 0)).save_pretrained(tmp_path / "run")
    path = tmp_path / "run/config.json"
    path.write_text(text := path.read_text(), encoding="utf-16", newline="\r\n")
    assert_same_outputs(type(saved).from_pretrained(export(capsys, tmp_path / "run")), saved)
    path.write_text(text[:-9])
    assert "config.json is damaged" in output_of(capsys, "check", tmp_path / "run", status=1)
    path.write_text(text)
    for content, cause in [(b'{"top_k": 3,}', "line 1"), (b'{"stop_strings": "\xe9"}', "UTF-8")]:
        (tmp_path / "run/generation_config.json").write_bytes(content)
        said = output_of(capsys, "export", tmp_path / "run", tmp_path / "new", status=2)
        assert "generation_config.json" in said and cause in said


@pytest.mark.filterwarnings("ignore")
def test_a_load_tells_of_an_adapter_that_was_scaled_otherwise(tmp_path):
    import peft

    def build(alpha):
        config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"])
        return peft.get_peft_model(language_model("plain", 0), config)

    build(4).save_pretrained(tmp_path)
    assert "lora_alpha" not in str(ts.load(tmp_path, {"model": build(4)}).report)
    with pytest.warns(ts.TruestepWarning, match="scaled differently"):
        report = ts.load(tmp_path, {"model": build(16)}).report
    assert "lora_alpha=4, but the model has 16" in str(report)


def test_a_schedule_free_optimizer_is_noticed_however_it_was_saved(tmp_path, capsys):
    run = make_run(0, 0, lambda model: third_party("ScheduleFreeAdamW")(model.parameters()))
    (model := run["model"]), run["optimizer"].train()
    train(model, run["optimizer"], range(4))
    ts.save(tmp_path / "dict", {"model": model, "optimizer": run["optimizer"].state_dict()})
    assert "not those for" in output_of(capsys, "export", tmp_path / "dict", tmp_path / "a")

    others = {"part": model.a, "other": torch.nn.Linear(1, 1), "config": {"train_mode": True}}
    ts.save(tmp_path / "run", run | others)
    said = output_of(capsys, "export", tmp_path / "run", tmp_path / "b", "--entry", "other")
    assert "train mode" not in said
    output_of(capsys, "export", tmp_path / "run", tmp_path / "c", "--entry", "part")
    run["optimizer"].eval()
    assert_identical(load_file(tmp_path / "c/model.safetensors"), dict(model.a.state_dict()))


@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "ScheduleFreeSGD", "SPlus", "wrapper"])
def test_a_schedule_free_run_exports_its_evaluation_weights_or_says_not(tmp_path, capsys, name):
    build = wrapped("ScheduleFreeWrapper") if name == "wrapper" else third_party(name)
    run = make_run(0, 0, lambda model: build(list(model.parameters())[1:]))
    run["optimizer"].train()
    train(run["model"], run["optimizer"], range(4))
    for mode in ("train", "eval"):
        ts.save(tmp_path / "run", run)
        said = output_of(capsys, "export", tmp_path / "run", tmp_path / mode, "--json")
        notes = "".join(json.loads(said)["notes"])
        run["optimizer"].eval()
        if mode == "train" and not name.startswith("ScheduleFree"):
            assert "not those for evaluation" in notes
        else:
            assert ("eval()" in notes) == (mode == "train")
            written = load_file(tmp_path / mode / "model.safetensors")
            assert_identical(written, dict(run["model"].state_dict()))
