"""Calls that come to a few other calls, among them a reduction."""

from typing import Any

import torch

from truestep.fuse.calls.table import handles, named, subject
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.fuse.symbols import ShapeUse


def _all(recorder: Recorder, mask: torch.Tensor) -> bool:
    return bool(recorder.call(torch.is_nonzero, recorder.call(torch.all, mask)))


@handles("dist")
def dist(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call, options = recorder.call, named(args, kwargs, "other", "p")
    return call(torch.norm, call(torch.sub, args[0], options["other"]), options.get("p", 2))


@handles("matmul", "__matmul__")
def matmul(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    symbols = [recorder.known.get(id(operand)) for operand in args]
    if len(args) != 2 or kwargs or not all(each and len(each.info.shape) == 1 for each in symbols):
        recorder.stop(f"it multiplies or factorises matrices, with {name}")
    return recorder.call(torch.dot, *args)


@handles("allclose")
def allclose(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    return _all(recorder, recorder.call(torch.isclose, *args, **kwargs))


@handles("equal")
def equal(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> bool:
    info, other = subject(recorder, args).info, named(args, kwargs, "other")["other"]
    recorder.note_shape_use(info, ShapeUse.SHAPE)
    if info.shape != recorder.describe(other).shape:
        return False
    return _all(recorder, recorder.call(torch.eq, args[0], other))


@handles("normalize")
def normalize(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call, options = recorder.call, named(args, kwargs, "p", "dim", "eps", "out")
    size = call(torch.norm, args[0], options.get("p", 2), options.get("dim", 1), True)
    size = call(torch.clamp_min, size, options.get("eps", 1e-12))
    return call(torch.div, args[0], size, out=options.get("out"))


@handles("cosine_similarity")
def cosine_similarity(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = dict(zip(("x1", "x2", "dim", "eps"), args)) | kwargs
    dim, eps = options.get("dim", 1), options.get("eps", 1e-8)
    a, b = (subject(recorder, (options[key],)).info for key in ("x1", "x2"))
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        recorder.stop(f"it calls {name} on tensors of two shapes or dtypes")
    units = [normalize(recorder, name, (options[key], 2, dim, eps), {}) for key in ("x1", "x2")]
    return recorder.call(torch.sum, recorder.call(torch.mul, *units), dim)
