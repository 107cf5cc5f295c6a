"""The storage options of `ts.fuse`, against the optimizers that it is given."""

import copy
import io

import pytest
import torch

import truestep as ts
from tests.precision.runs import distance, encodings, movement, params_of, run, weights
from tests.sameness import assert_identical, assert_ran_on, contents, set_gradients

ADAM = {"exp_avg": torch.int8, "exp_avg_sq": torch.uint8}


class Handmade(torch.optim.Optimizer):
    """Assigns new tensors, keeps a copy of the weights, and has methods that use its state."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.01})
        self.is_odd = False

    @torch.no_grad()
    def step(self):
        if self.is_odd:
            torch.arange(3)  # No program can hold this.
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if "z" not in state:
                    state.update(z=p.clone(), m=torch.zeros_like(p), v=torch.zeros_like(p))
                state["m"] = 0.9 * state["m"] + 0.1 * p.grad
                state["v"].mul_(0.999).addcmul_(p.grad, p.grad, value=0.001)
                state["z"].mul_(0.999).addcdiv_(state["m"], state["v"].sqrt() + 1e-8, value=-0.01)
                p.mul_(0.9).add_(state["z"], alpha=0.1)

    def damp(self):
        for state in self.state.values():
            if "m" in state:
                state["m"].mul_(-0.5)
                state["v"] = state.get("v") * 2


def test_a_fused_adamw_has_the_built_in_ones_codes():
    fused = run(ts.fuse(torch.optim.AdamW(weights()), strict=True, state_dtype="int8"), 4)
    assert_ran_on(fused, "cpu")
    assert encodings(fused) == ADAM and not encodings(fused, 1)
    built_in = run(ts.optim.AdamW(weights(), state_dtype="int8"), 4)
    assert distance(movement(fused), movement(built_in)) < 1e-4
    assert 0 < distance(movement(fused), movement(run(torch.optim.AdamW(weights()), 4))) < 0.02


def test_other_methods_and_a_step_that_falls_back_get_the_values():
    fused, plain = ts.fuse(Handmade(weights()), state_dtype="int8"), Handmade(weights())
    for optimizer in (fused, plain):
        run(optimizer, 3).damp()
        run(optimizer, 1, 3).is_odd = True
    with pytest.warns(UserWarning, match="takes the full memory"):
        run(fused, 1, 4)
    assert encodings(fused) == {"m": torch.int8, "v": torch.uint8}
    fused.is_odd = False
    assert_ran_on(run(fused, 2, 5), "cpu")
    assert encodings(fused) == {"m": torch.int8, "v": torch.uint8}
    assert distance(movement(fused), movement(run(plain, 3, 4))) < 0.03
    assert "z  " in str(ts.explain(fused)) and "follows the weights" in str(ts.explain(fused))


@pytest.mark.parametrize("how", ["state_dict", "deepcopy", "read"])
def test_a_run_continues_bit_for_bit(how):
    def make():
        return ts.fuse(torch.optim.AdamW(weights()), state_dtype="int8")

    first = run(make(), 2)
    if how == "state_dict":
        file, second = io.BytesIO(), make()
        torch.save(first.state_dict(), file)
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        second.load_state_dict(saved)
        for param, old in zip(params_of(second), params_of(first)):
            param.data.copy_(old)
        with pytest.raises(ts.TruestepError, match=r"'exp_avg' of .* is in 8 bits"):
            ts.fuse(torch.optim.AdamW(weights())).load_state_dict(saved)
    elif how == "deepcopy":
        second = copy.deepcopy(first)
    else:
        second = first
        assert all(state["exp_avg_sq"].min() > 0 for state in first.state.values())
    assert_identical(contents(run(second, 2, 2)), contents(run(make(), 4)))


@pytest.mark.parametrize("kind", [True, "split"])
def test_masters_give_the_float32_run(kind):
    params = weights(torch.bfloat16)
    fused = ts.fuse(torch.optim.AdamW(params), strict=True, master_weights=kind)
    wide = ts.fuse(torch.optim.AdamW([torch.nn.Parameter(p.detach().float()) for p in params]))
    for step in range(4):
        set_gradients(params, step)
        for twin, param in zip(params_of(wide), params):
            twin.grad = param.grad.float()
        fused.step(), wide.step()
        fused.load_state_dict(copy.deepcopy(fused.state_dict()))
    for twin, (param, state) in zip(params_of(wide), fused.state.items()):
        bits = param.detach().float().view(torch.int32) + state.get("master_remainder", 0)
        assert torch.equal(state.get("master", bits.view(torch.float32)), twin)


def test_stochastic_rounding_keeps_small_updates_and_refuses_the_original_step(monkeypatch):
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = ts.fuse(torch.optim.SGD([("w", param)], lr=2.0**-11), stochastic_rounding=True)
    for _ in range(64):
        optimizer.step()
    assert param.double().mean().item() == pytest.approx(1 - 2.0**-5, abs=0.001)
    monkeypatch.setenv("TRUESTEP_BACKEND", "loop")
    with pytest.raises(ts.TruestepError, match=r"w.* cannot be stepped with stochastic_rounding"):
        optimizer.step()


@pytest.mark.parametrize("state_dtype", ["float32", pytest.param("int8", marks=pytest.mark.slow)])
def test_the_steps_own_16_bit_rounding_does_not_stall_a_decay(state_dtype):
    param = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    optimizer = ts.fuse(torch.optim.RMSprop([param], alpha=0.999), state_dtype=state_dtype)
    for step in range(101):
        param.grad = torch.full_like(param, float(step == 0))
        optimizer.step()
    found = optimizer.state[param]["square_avg"].float().mean().item()
    assert found == pytest.approx(0.001 * 0.999**100, rel=0.01)


@pytest.mark.slow
def test_a_schedule_free_eval_works_beside_randomly_rounded_weights():
    from pytorch_optimizer import ScheduleFreeAdamW

    plain = ScheduleFreeAdamW(weights(), lr=0.1)
    fused = ScheduleFreeAdamW(weights(torch.bfloat16), lr=0.1)
    ts.fuse(fused, strict=True, stochastic_rounding=True, state_dtype="int8")
    for optimizer in (plain, fused):
        optimizer.train()
        run(optimizer, 4).eval()
    assert distance(movement(fused), movement(plain)) < 0.1


def test_a_bad_option_changes_nothing():
    optimizer = torch.optim.AdamW(weights())
    with pytest.raises(ValueError, match="'int8', 'bfloat16', 'float32'"):
        ts.fuse(optimizer, state_dtype="fp8")
    assert type(optimizer) is torch.optim.AdamW


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Yogi", ADAM),
        ("AdaBelief", {"exp_avg": torch.int8, "exp_avg_var": torch.uint8}),
        ("FTRL", {}),
        ("CAME", {"exp_avg": torch.int8}),
        ("MADGRAD", {"s": torch.int8, "grad_sum_sq": torch.uint8}),
        ("ScheduleFreeAdamW", {"exp_avg_sq": torch.uint8}),
        ("Prodigy", ADAM | {"s": torch.int8}),
    ],
)
def test_third_party_optimizers_follow_their_float32_runs(name, expected):
    import prodigyopt
    import pytorch_optimizer

    def make():
        optimizer = getattr(prodigyopt if name == "Prodigy" else pytorch_optimizer, name)(weights())
        getattr(optimizer, "train", object)()
        return optimizer

    fused, plain = run(ts.fuse(make(), strict=True, state_dtype="int8"), 6), run(make(), 6)
    assert encodings(fused) == expected
    for optimizer in (fused, plain):
        getattr(optimizer, "eval", object)()
    assert distance(movement(fused), movement(plain)) < 0.03


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.filterwarnings("ignore:.*slower fused than unfused")
def test_a_variance_under_a_root_is_not_rounded_below_zero(is_fused):
    def result(**storage):
        options = {"centered": True, "alpha": 0.5}
        if is_fused:
            optimizer = ts.fuse(torch.optim.RMSprop(weights()[:1], **options), **storage)
        else:
            optimizer = ts.optim.RMSprop(weights()[:1], **options, **storage)
        run(optimizer, 1)
        for _ in range(9):  # The same gradient again, so the variance nears 0.
            optimizer.step()
        return optimizer

    narrow = result(state_dtype="int8")
    assert torch.equal(movement(narrow), movement(result()))
    assert "root of a difference" in str(ts.explain(narrow))


class Averaging(torch.optim.SGD):
    """It switches between two points as a schedule-free optimizer does."""

    def eval(self):
        for p, state in self.state.items():
            p.data.lerp_(end=state["momentum_buffer"], weight=0.25)

    @torch.no_grad()
    def train(self):
        for p, state in self.state.items():
            p.copy_(torch.lerp(p, state["momentum_buffer"], -1 / 3))


@pytest.mark.parametrize("kind", [True, "split"])
def test_eval_works_on_the_masters_or_names_the_tensor(kind):
    params = weights(torch.bfloat16)
    fused = run(ts.fuse(Averaging(params, momentum=0.9), strict=True, master_weights=kind), 2)

    def masters():
        for param, state in fused.state.items():
            bits = param.detach().float().view(torch.int32) + state.get("master_remainder", 0)
            yield state.get("master", bits.view(torch.float32)), state["momentum_buffer"]

    expected = [master.lerp(end, 0.25) for master, end in masters()]
    fused.eval()
    for (master, _), param, exact in zip(masters(), params, expected):
        torch.testing.assert_close(master, exact)
        torch.testing.assert_close(param, exact.bfloat16())
    with pytest.raises(ts.TruestepError, match=r"Averaging.train has failed at .*\[0\]"):
        fused.train()


@pytest.mark.parametrize("kind", [True, pytest.param("split", marks=pytest.mark.slow)])
def test_masters_may_be_turned_off_and_on_again(kind):
    fused = ts.fuse(torch.optim.SGD(weights(torch.bfloat16), lr=0.1), strict=True)
    for step, masters in enumerate((True, False, kind)):
        fused.param_groups[0]["master_weights"] = masters
        run(fused, 1, step)
    exact = run(torch.optim.SGD(weights(), lr=0.1), 3)
    assert distance(movement(fused), movement(exact)) < 0.1


def test_state_takes_signed_codes_when_a_factor_turns_negative():
    class Turning(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            (group,) = self.param_groups
            for p in group["params"]:
                if not (state := self.state[p]):
                    state["sum"] = torch.zeros_like(p)
                p.sub_(state["sum"].mul_(0.9).add_(p.grad.abs(), alpha=group["lr"]))

    fused, plain = ts.fuse(Turning(weights()), strict=True, state_dtype="int8"), Turning(weights())
    assert encodings(run(fused, 3)) == {"sum": torch.uint8}
    for optimizer in (fused, run(plain, 3)):
        optimizer.param_groups[0]["lr"] = -0.01
        run(optimizer, 2, 3)
    assert encodings(fused) == {"sum": torch.int8}
    assert distance(movement(fused), movement(plain)) < 0.03
