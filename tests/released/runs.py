"""Small training runs that any version of truestep can make, and digests of their bits.

Inputs come from integer arithmetic, and whatever plain torch computes here multiplies only by
powers of two, so the bits do not depend on the machine. The pickles name the classes in this file.
"""

import hashlib
import inspect
from functools import partial

import torch
from torch import nn

import truestep as ts

STEPS = 4  # before a run is saved, and again after it


class Tiger(ts.optim.RuleOptimizer):
    def __init__(self, params, lr=1e-2, beta=0.9, **options):
        super().__init__(params, {"lr": lr, "beta": beta}, **options)

    @staticmethod
    def initial_state(param):
        return {"step": 0, "momentum": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr, beta):
        state["step"] = state["step"] + 1
        state["momentum"] = torch.lerp(state["momentum"], grad, 1 - beta)
        return param - lr / state["step"] * state["momentum"].sign()


class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr=2**-6):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = self.state[param]
                if not state:
                    state.update(step=0, momentum=torch.zeros_like(param))
                state["step"] += 1
                state["momentum"].mul_(0.5).add_(param.grad, alpha=0.25)
                param.add_(state["momentum"].sign(), alpha=-group["lr"])


class PicklesItsHooks(Signum):
    def __getstate__(self):
        return vars(self)


def noise(like, seed):
    numbers = torch.arange(like.numel()) + 37 * seed + 11
    return ((numbers**3 % 1021 - 510) / 256).view(like.shape).to(like.dtype)


def make_model(dtype, width=5):
    model = nn.Sequential(nn.Embedding(7, width), nn.BatchNorm1d(width), nn.Linear(width, 7))
    model[2].weight = model[0].weight
    model.to(dtype)
    for index, param in enumerate(model.parameters()):
        param.data.copy_(noise(param, index))
    return model


def make_run(optimizer, dtype=torch.float32, width=5, ema=None, attached=True, averaged=False):
    model = make_model(dtype, width)
    run = {"model": model, "optimizer": optimizer(model.named_parameters())}
    if ema is not None:
        run["ema" if attached else "loose_ema"] = average = ts.EMA(model, **ema)
        if attached:
            average.attach(run["optimizer"])
    if averaged:
        run["averaged"] = ts.NameMatchedAveragedModel(model, avg_fn=halfway)
    return run


def halfway(average, weight, count):
    return (average + weight) / 2


def fused(kind, **options):
    return lambda params: ts.fuse(kind(params), **options)


MOMENTUM = partial(torch.optim.SGD, lr=2**-5, momentum=0.5)
RUNS = {
    "adamw-ema": partial(
        make_run,
        partial(ts.optim.AdamW, lr=0.01, clip_grad_norm=1.0, skip_nonfinite=True),
        ema={"decay": [0.9, "equal"], "warmup": 3},
    ),
    "nadam-masters": partial(
        make_run, partial(ts.optim.NAdam, master_weights=True), torch.bfloat16, ema={"decay": 0.9}
    ),
    "adam-stochastic": partial(
        make_run, partial(ts.optim.Adam, stochastic_rounding=True, rounding_seed=7), torch.bfloat16
    ),
    "lamb-capturable": partial(
        make_run, partial(ts.optim.Lamb, capturable=True), ema={"capturable": True, "every": 3}
    ),
    "rule-loose-ema": partial(
        make_run, Tiger, ema={"decay": 0.8, "buffers": "average", "start": 1}, attached=False
    ),
    "fused-torch-ema": partial(make_run, fused(MOMENTUM, strict=True), ema={"decay": 0.5}),
    "fused-own-clipped": partial(make_run, fused(Signum, clip_grad_norm=1.0, strict=True)),
    "plain-ema-averaged": partial(make_run, MOMENTUM, ema={"trainable_only": True}, averaged=True),
    "pickled-hooks": partial(make_run, PicklesItsHooks, ema={"decay": 0.75}),
}


def train(run, first, steps=STEPS):
    model = run["model"]
    for step in range(first, first + steps):
        for index, param in enumerate(model.parameters()):
            param.grad = None if (step + index) % 7 == 6 else noise(param, 10 * step + index + 5)
        model[1].running_mean.add_(0.25)
        run["optimizer"].step()
        if "loose_ema" in run:
            run["loose_ema"].update()
        if "averaged" in run:
            run["averaged"].update_parameters(model)
    model.zero_grad()
    return run


def digest(value):
    tensor = torch.as_tensor(value).detach()
    content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(f"{tensor.dtype}{tuple(tensor.shape)}".encode() + content).hexdigest()[:8]


def digests(run):
    """One digest for each kind of tensor in the run, such as all of the `exp_avg`."""
    kinds = {}
    for name, part in run.items():
        if name == "optimizer":
            for param in run["model"].parameters():
                for key, value in part.state[param].items():
                    kinds.setdefault(key, []).append(value)
        else:
            kinds[name] = [value for _, value in sorted(part.state_dict().items())]
        if name.endswith("ema"):
            kinds["updates"] = [part.updates]
    return {
        kind: hashlib.sha256("".join(map(digest, values)).encode()).hexdigest()[:12]
        for kind, values in sorted(kinds.items())
    }


BUILT_INS = {
    **{name: {} for name in ("AdamW", "NAdam", "Adamax", "Adadelta", "Rprop", "ASGD", "Adan")},
    **{name: {} for name in ("Lamb", "Lars", "Lion")},
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "RAdam": {"betas": (0.9, 0.99)},
    "Adagrad": {"lr_decay": 0.1},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "AdEMAMix": {"alpha_warmup": 5},
}
VARIANTS = {
    "float32": (torch.float32, {}),
    "float64": (torch.float64, {}),
    "float16": (torch.float16, {}),
    "clipped": (torch.float32, {"clip_grad_norm": 1.0, "maximize": True}),
    "masters": (torch.bfloat16, {"master_weights": True}),
    "capturable": (torch.float32, {"capturable": True}),
}


def built_in_digests(name, variant="float32", width=37):
    kind, (dtype, options) = getattr(ts.optim, name), VARIANTS[variant]
    decay = {"weight_decay": 0.1} if "weight_decay" in inspect.signature(kind).parameters else {}
    run = make_run(partial(kind, lr=0.01, **BUILT_INS[name], **decay, **options), dtype, width)
    found = digests(train(run, 0, 2 * STEPS))
    assert ts.explain(run["optimizer"]).fused_fraction == 1
    return found


def all_built_in_digests():
    """Every variant, with a tensor large enough to be divided among threads."""
    return {
        f"{name}-{variant}": built_in_digests(name, variant, width=20011)
        for name in BUILT_INS
        for variant in VARIANTS
    }
