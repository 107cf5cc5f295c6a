"""A hand-written loop under accelerate, in one process or on each rank."""

import copy

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import truestep as ts
from tests.checkpoint.runs import Net, assert_identical
from tests.integrations.contracts import loss_of
from tests.integrations.kinds import Shadow, assert_close, assert_kernels_ran

DECAY = 0.6
OVERFLOW = 3


class Run:
    """Two batches a step. With "fp16", one step overflows."""

    def __init__(self, make, precision="no", seed=0, before=lambda run: None):
        AcceleratorState._reset_state()
        self.accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=2,
            mixed_precision="bf16" if precision == "bf16" else "no",
        )
        if precision == "fp16":  # accelerate makes a scaler only for a GPU.
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        self.net = Net(seed).to(torch.float32 if precision == "bf16" else torch.float64)
        self.net.idle.requires_grad_(False)
        self.inner = make([p for p in self.net.parameters() if p.requires_grad])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.inner, 0.8)
        before(self)
        prepared = self.accelerator.prepare(self.net, self.inner, scheduler)
        self.model, self.optimizer, self.scheduler = prepared
        self.ema = ts.EMA(self.model, DECAY, trainable_only=True).attach(self.optimizer)
        self.skipped = []

    def train(self, batches):
        accelerator = self.accelerator
        for batch in batches:
            with accelerator.accumulate(self.model):
                loss = loss_of(self.model, batch + 100 * accelerator.process_index)
                overflows = accelerator.scaler is not None and batch == OVERFLOW
                accelerator.backward(loss * torch.inf if overflows else loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            if accelerator.sync_gradients and accelerator.optimizer_step_was_skipped:
                self.skipped.append(batch)
        return self

    def results(self):
        return copy.deepcopy((dict(self.net.named_parameters()), self.ema.state_dict()))

    def parts(self):
        parts = {name: getattr(self, name) for name in ("model", "optimizer", "scheduler", "ema")}
        return parts | ({"scaler": self.accelerator.scaler} if self.accelerator.scaler else {})


def train_stop_and_resume(folder, kind, precision):
    ours = Run(kind, precision)
    shadow = Shadow(kind, ours.inner, DECAY) if precision == "bf16" else None
    ours.train(range(6))
    ts.save(folder / "ours", ours.parts())
    if kind.is_sharded:
        ours.inner.consolidate_state_dict(to=None)
    else:
        ours.accelerator.register_for_checkpointing(ours.ema)
    ours.accelerator.save_state(folder / "theirs", safe_serialization=False)
    ours.accelerator.wait_for_everyone()
    ours.train(range(6, 10))
    assert_kernels_ran(ours.optimizer)
    assert ours.skipped == [OVERFLOW] * (precision == "fp16")
    assert ours.ema.updates == 5 - len(ours.skipped)
    if shadow:
        shadow.check(ours.net, ours.ema)
    else:
        assert_close(ours.results(), Run(kind.twin, precision).train(range(10)).results())

    resumed = Run(kind, precision, seed=1)
    ts.load(folder / "ours", resumed.parts())
    assert_identical(resumed.train(range(6, 10)).results(), ours.results())

    resumed = Run(kind, precision, seed=2)
    if kind.is_sharded:
        ts.load(folder / "ours", {"ema": resumed.ema})
    else:
        resumed.accelerator.register_for_checkpointing(resumed.ema)
    resumed.accelerator.load_state(folder / "theirs")
    assert_identical(resumed.train(range(6, 10)).results(), ours.results())
    assert resumed.ema.updates == ours.ema.updates

    def load_first(run):
        ts.load(folder / "ours", {"model": run.net, "optimizer": run.inner})

    resumed = Run(kind, precision, seed=3, before=load_first)
    later = {k: v for k, v in resumed.parts().items() if k not in ("model", "optimizer")}
    ts.load(folder / "ours", later)
    assert_identical(resumed.train(range(6, 10)).results(), ours.results())
    return ours
