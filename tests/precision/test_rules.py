"""`state_dtype` and split masters on the built-in optimizers and on users' rules."""

import copy
import io

import pytest
import torch

import truestep as ts
from tests.precision.runs import distance, encodings, movement, params_of, run, weights
from tests.sameness import FORMS, assert_identical, assert_ran_on, contents, set_gradients
from truestep.cli.measure import peak_memory
from truestep.precision import decode

SIGNED, UNSIGNED = torch.int8, torch.uint8
ADAM = {"exp_avg": SIGNED, "exp_avg_sq": UNSIGNED}
LEAN = {"state_dtype": "int8", "stochastic_rounding": True}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("AdamW", {}, ADAM),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}, {"momentum_buffer": SIGNED}),
        ("ASGD", {}, {}),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("Prodigy", {}, ADAM | {"s": SIGNED}),
                ("Prodigy", {"slice_p": 3}, ADAM),
                (
                    "Adam",
                    {"amsgrad": True, "weight_decay": 0.1},
                    ADAM | {"max_exp_avg_sq": UNSIGNED},
                ),
                ("Adamax", {}, {"exp_avg": SIGNED, "exp_inf": UNSIGNED}),
                ("Adagrad", {"initial_accumulator_value": 0.1}, {"sum": UNSIGNED}),
                ("Adadelta", {}, {"square_avg": UNSIGNED, "acc_delta": UNSIGNED}),
                ("RMSprop", {}, {"square_avg": UNSIGNED}),
                ("RMSprop", {"centered": True, "momentum": 0.9}, {"momentum_buffer": SIGNED}),
                ("Rprop", {}, {"prev": SIGNED, "step_size": UNSIGNED}),
                ("Lamb", {}, ADAM),
                ("NAdam", {}, ADAM),
                ("RAdam", {}, ADAM),
                ("Adafactor", {}, {}),
            ]
        ),
    ],
)
def test_8_bit_state_follows_the_float32_run(name, options, expected):
    make = getattr(ts.optim, name)
    narrow = run(make(weights(), state_dtype="int8", **options), 8)
    assert_ran_on(narrow, "cpu")
    assert encodings(narrow) == encodings(narrow, 2) == expected and not encodings(narrow, 1)
    exact = run(make(weights(), foreach=True, **options), 8)
    assert distance(movement(narrow), movement(exact)) < 0.03


@pytest.mark.parametrize("state_dtype", ["int8", pytest.param(torch.bfloat16, marks=slow)])
def test_every_form_and_thread_count_rounds_alike(state_dtype):
    def result(threads=1, **form):
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            return movement(run(ts.optim.AdamW(weights(), state_dtype=state_dtype, **form), 4))
        finally:
            torch.set_num_threads(before)

    expected = result()
    assert torch.equal(result(3), expected)
    for form in ("foreach", "loop"):  # Another noise would be a hundred times as far.
        assert distance(result(**FORMS[form]), expected) < 1e-4


@pytest.mark.parametrize("state_dtype", ["int8", pytest.param("bfloat16", marks=slow)])
def test_the_second_moment_follows_gradients_that_shrink(state_dtype):
    param, scales = torch.zeros(64, 97), torch.logspace(-4, 0, 64)[:, None]
    optimizer = ts.optim.AdamW([param], state_dtype=state_dtype)
    param.grad, exact = scales.expand(64, 97).clone(), torch.zeros(64, 97)
    for step in range(1200):
        param.grad *= 0.01 if step == 50 else 1
        optimizer.step()
        exact.lerp_(param.grad**2, 0.001)
    state = optimizer.state[param]
    found = state.get("exp_avg_sq")
    if found is None:
        found = decode(state["exp_avg_sq_codes_v1"], state["exp_avg_sq_scales_v1"])
    assert (found / exact - 1).abs().max() < 0.2


@pytest.mark.parametrize("bad", [float("inf"), float("nan"), 1e30])
def test_a_bad_gradient_stays_in_its_element(bad):
    spoilt, clean = (run(ts.optim.AdamW(weights(), state_dtype="int8"), 1) for _ in range(2))
    set_gradients(params_of(spoilt), 1)
    params_of(spoilt)[0].grad[0, 5] = bad
    spoilt.step()
    found, expected = movement(run(spoilt, 2, 2)), movement(run(clean, 3, 1))
    assert found.isnan().nonzero().tolist() == [[5]]
    assert bad == 1e30 or distance(found[6:64], expected[6:64]) < 0.02


def test_the_full_size_state_never_exists():
    param = torch.zeros(1024, 1024, dtype=torch.bfloat16)
    param.grad = torch.ones_like(param)
    optimizer = ts.optim.AdamW([param], **LEAN)
    with peak_memory(param.device) as memory:
        optimizer.step()
        optimizer.step()
    assert memory.peak / param.numel() < 2.1 and ts.explain(optimizer).state_bytes == 2.0625


def test_float32_state_beside_16_bit_weights():
    optimizer = run(ts.optim.AdamW(weights(torch.bfloat16), state_dtype="float32"), 3)
    wide = ts.optim.AdamW(weights())
    for step in range(3):
        set_gradients(params_of(optimizer), step)
        for param, narrow in zip(params_of(wide), params_of(optimizer)):
            param.grad = narrow.grad.float()
        wide.step()
    for found, expected in zip(optimizer.state.values(), wide.state.values()):
        assert_identical(found, expected)


def master(param, remainder):
    return (param.detach().float().view(torch.int32) + remainder).view(torch.float32)


@pytest.mark.parametrize("form", ["fused", "loop"])
def test_a_split_master_is_the_whole_one(form):
    split, whole = (
        run(ts.optim.AdamW(weights(torch.bfloat16), master_weights=kind, **FORMS[form]), 5)
        for kind in ("split", True)
    )
    for (param, state), other in zip(split.state.items(), whole.state.values()):
        assert torch.equal(master(param, state["master_remainder"]), other["master"])
        assert ((param - other["master"]).abs() <= param.abs() * 2**-8).all()
    split.load_state_dict(copy.deepcopy(whole.state_dict()))
    for param, other in zip(split.state, whole.state):
        param.data.copy_(other)
    for (param, state), other in zip(
        run(split, 1, 5).state.items(), run(whole, 1, 5).state.values()
    ):
        assert "master" not in state
        assert torch.allclose(master(param, state["master_remainder"]), other["master"], 2e-7, 1e-9)


@pytest.mark.parametrize("written", [0.0, -0.0, 3.0, float("inf")])
def test_a_stale_remainder_moves_a_written_weight_by_under_half_an_ulp(written):
    optimizer = run(ts.optim.AdamW(weights(torch.bfloat16), master_weights="split"), 2)
    param = params_of(optimizer)[0]
    param.data.fill_(written)
    optimizer.param_groups[0]["lr"] = 0.0
    assert (params_of(run(optimizer, 1))[0] == written).all()


@pytest.mark.parametrize("other", [{"name": "b"}, {"weight": 2.0}, {"grad": -1.0}, {"seed": 1}])
def test_optimizers_of_one_parameter_draw_different_noise(other):
    """They differ in the last element at most."""

    def rounded_down(name="a", weight=1.0, grad=1.0, seed=0):
        param = torch.ones(4096, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        param[-1], param.grad[-1] = weight, grad
        options = {"stochastic_rounding": True, "rounding_seed": seed}
        ts.optim.SGD([(name, param)], lr=2.0**-9, **options).step()
        return param < 1

    assert torch.equal(rounded_down(), rounded_down())
    assert abs((rounded_down() == rounded_down(**other)).float().mean() - 0.5) < 0.05


def test_a_state_dict_resumes_bit_for_bit_and_stops_a_plain_optimizer():
    whole, first, second = (ts.optim.AdamW(weights(torch.bfloat16), **LEAN) for _ in range(3))
    file = io.BytesIO()
    torch.save(run(first, 2).state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.load_state_dict(saved)
    for param, old in zip(params_of(second), params_of(first)):
        param.data.copy_(old)
    assert_identical(contents(run(second, 2, 2)), contents(run(whole, 4)))

    plain = torch.optim.AdamW(weights(torch.bfloat16))
    plain.load_state_dict(saved)
    with pytest.raises(KeyError, match="exp_avg"):
        run(plain, 1)
    with pytest.raises(ts.TruestepError, match="something has cast"):
        second.load_state_dict(plain.state_dict())


def test_a_group_has_its_own_state_dtype_and_may_change_it():
    params = weights()
    groups = [{"params": params[:2], "state_dtype": torch.int8}, {"params": params[2:]}]
    optimizer = run(ts.optim.AdamW(groups), 2)
    assert (encodings(optimizer), encodings(optimizer, 2)) == (ADAM, {})
    for group, state_dtype in zip(optimizer.param_groups, [None, "int8"]):
        group["state_dtype"] = state_dtype
    assert (encodings(run(optimizer, 2, 2)), encodings(optimizer, 2)) == ({}, ADAM)
    assert distance(movement(optimizer), movement(run(ts.optim.AdamW(weights()), 4))) < 0.02


@pytest.mark.parametrize("form", ["fused", "loop"])
@pytest.mark.parametrize(
    ("key", "damage"),
    [
        ("exp_avg_scales_v1", lambda scales: scales[1:].clone()),
        ("exp_avg_scales_v1", lambda scales: scales.repeat_interleave(2)[::2]),
        ("exp_avg_codes_v1", torch.Tensor.float),
        ("exp_avg_sq_scales_v1", lambda scales: None),
    ],
)
def test_damaged_codes_are_refused_by_name(form, key, damage):
    named = [(f"w{i}", param) for i, param in enumerate(weights())]
    optimizer = run(ts.optim.AdamW(named, state_dtype="int8", **FORMS[form]), 2)
    state = optimizer.state[named[3][1]]
    state[key] = damage(state[key])
    before = movement(optimizer)
    with pytest.raises(ts.TruestepError, match=r"exp_avg.* of .*w3"):
        run(optimizer, 1)
    assert torch.equal(movement(optimizer), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state_dtype": "int4"}, "'int8', 'bfloat16', 'float32'"),
        ({"state_dtype": torch.float16}, "'int8', 'bfloat16', 'float32'"),
        ({"master_weights": "half"}, "False, True and 'split'"),
        ({"state_dtype": "int8", "differentiable": True}, "excludes differentiable"),
    ],
)
def test_a_bad_option_lists_the_choices(options, message):
    with pytest.raises(ValueError, match=message):
        ts.optim.AdamW(weights(), **options)


class Misnamed(ts.optim.RuleOptimizer):
    """Its keys say the opposite of what they hold."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.01}, **options)

    @staticmethod
    def initial_state(param):
        zeros = {key: torch.zeros_like(param) for key in ("momentum", "variance", "last", "odd")}
        return zeros | {"buffer": param.clone(), "odd": torch.ones_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr):
        state["momentum"] = state["momentum"].lerp(grad.abs(), 0.1)
        state["variance"] = 0.9 * state["variance"] - grad
        state["odd"] = state["odd"] + 0.01 * grad
        step = state["variance"] / (state["momentum"] + 1e-8) / state["odd"]
        state["buffer"] = 0.999 * state["buffer"] + lr * step
        return 0.9 * param + 0.1 * state["buffer"] + state["last"]


def test_the_program_decides_what_is_encoded_and_explain_says_why():
    optimizer = run(Misnamed(weights(), state_dtype="int8", foreach=True), 3)
    report = ts.explain(optimizer)
    assert {s.key: (s.encoding, s.reason.split(",")[0]) for s in report.state if s.tensors > 1} == {
        "momentum": ("8-bit, non-negative", ""),
        "variance": ("8-bit, signed", ""),
        "last": ("float32", "the step does not change it"),
        "odd": ("float32", "the step divides by it"),
        "buffer": ("float32", "it follows the weights"),
    }
    assert "under 4,096 elements" in str(report) and "14.07 bytes a parameter" in str(report)


class Turning(ts.optim.RuleOptimizer):
    """Its state is non-negative until `phase` passes 1, when matrices take an untraceable path."""

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.01, "phase": 0.5}, **options)

    @staticmethod
    def initial_state(param):
        return {"total": torch.zeros_like(param)}

    @staticmethod
    def rule(param, grad, state, *, lr, phase):
        if param.ndim > 1 and phase > 1:
            state["total"] = state["total"] - grad.abs().sort().values
        else:
            state["total"] = 0.5 * state["total"] + grad.abs()
        return param - lr * state["total"]


@pytest.mark.parametrize("shapes", [[(64, 80)], [(64, 80), (5120,)]])
@pytest.mark.filterwarnings("ignore:.*runs as a plain loop")
def test_state_of_a_rule_that_becomes_untraceable_may_turn_negative(shapes):
    params = [torch.nn.Parameter(torch.zeros(shape)) for shape in shapes]
    optimizer = Turning(params, state_dtype="int8", foreach=True)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(3):
        optimizer.step()
    assert UNSIGNED in [tensor.dtype for tensor in optimizer.state[params[0]].values()]
    optimizer.param_groups[0]["phase"] = 2.0
    for _ in range(3):
        optimizer.step()
    totals = [1, 1.5, 1.75, 0.75, -0.25, -1.25]
    torch.testing.assert_close(params[0].data, torch.full(shapes[0], -0.01 * sum(totals)))
