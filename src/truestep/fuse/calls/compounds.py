"""Calls that come to a few other calls on the same stand-ins."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from truestep.fuse.calls.table import handles, named, subject
from truestep.fuse.cohorts import Detail
from truestep.fuse.recorder import Arguments, Keywords, Recorder


def _call(recorder: Recorder, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return recorder.dispatch(recorder, func, args, kwargs)


@handles("dist")
def dist(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call, options = partial(_call, recorder), named(args, kwargs, "other", "p")
    return call(torch.norm, call(torch.sub, args[0], options["other"]), options.get("p", 2))


@handles("matmul", "__matmul__")
def matmul(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbols = [recorder.known.get(id(operand)) for operand in args]
    if len(args) != 2 or kwargs or not all(each and len(each.shape) == 1 for each in symbols):
        recorder.stop(f"it multiplies or factorises matrices, with {name}")
    return _call(recorder, torch.dot, *args)


@handles("isclose", "allclose")
def isclose(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call = partial(_call, recorder)
    options = named(args, kwargs, "other", "rtol", "atol", "equal_nan")
    a, b = args[0], options["other"]
    dtypes = {(recorder.known.get(id(each)) or each).dtype for each in (a, b)}
    if len(dtypes) > 1 or not dtypes.pop().is_floating_point or options.get("equal_nan"):
        recorder.stop(f"it calls {name} with arguments that a program cannot take")
    allowed = call(torch.abs, call(torch.mul, b, options.get("rtol", 1e-5)))
    allowed = call(torch.add, allowed, options.get("atol", 1e-8))
    gap = call(torch.abs, call(torch.sub, a, b))
    near = call(torch.logical_and, call(torch.isfinite, gap), call(torch.le, gap, allowed))
    close = call(torch.logical_or, call(torch.eq, a, b), near)
    return close if name == "isclose" else recorder.decide(call(torch.all, close))


@handles("equal")
def equal(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    a, b = args[0], named(args, kwargs, "other")["other"]
    recorder.look_at(subject(recorder, args), Detail.SHAPE)
    if subject(recorder, args).shape != (recorder.known.get(id(b)) or b).shape:
        return False
    return recorder.decide(_call(recorder, torch.all, _call(recorder, torch.eq, a, b)))


@handles("normalize")
def normalize(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call, options = partial(_call, recorder), named(args, kwargs, "p", "dim", "eps", "out")
    size = call(torch.norm, args[0], options.get("p", 2), options.get("dim", 1), True)
    size = call(torch.clamp_min, size, options.get("eps", 1e-12))
    return call(torch.div, args[0], size, out=options.get("out"))


@handles("cosine_similarity")
def cosine_similarity(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = dict(zip(("x1", "x2", "dim", "eps"), args)) | kwargs
    dim, eps = options.get("dim", 1), options.get("eps", 1e-8)
    a, b = (recorder.known.get(id(options[key])) for key in ("x1", "x2"))
    if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
        recorder.stop(f"it calls {name} on tensors of two kinds")
    units = [normalize(recorder, name, (options[key], 2, dim, eps), {}) for key in ("x1", "x2")]
    return _call(recorder, torch.sum, _call(recorder, torch.mul, *units), dim)
