"""Calls that come to a few other calls, among them a reduction."""

from typing import Any

import torch

from truestep.fuse.calls.arithmetic import spread_options
from truestep.fuse.calls.table import MATRICES, handles, named, subject
from truestep.fuse.recorder import Arguments, Keywords, Recorder
from truestep.program import compute_dtype
from truestep.trace import ShapeUse

_PRODUCT_DIMENSIONS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1)}


def _all(recorder: Recorder, mask: torch.Tensor) -> bool:
    return bool(recorder.call(torch.is_nonzero, recorder.call(torch.all, mask)))


def _is_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


@handles("dist")
def dist(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    call, options = recorder.call, named(args, kwargs, "other", "p")
    return call(torch.norm, call(torch.sub, args[0], options["other"]), options.get("p", 2))


@handles("matmul", "__matmul__", *_PRODUCT_DIMENSIONS)
def matmul(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Where one side is a row or a column, a product is a broadcast and a sum."""
    infos = [recorder.describe(x) for x in args if isinstance(x, torch.Tensor)]
    counts = tuple([len(info.shape) for info in infos])
    if len(infos) != 2 or kwargs or 0 in counts or _PRODUCT_DIMENSIONS.get(name, counts) != counts:
        recorder.stop(f"{MATRICES}, with {name}")
    if counts == (1, 1):
        return recorder.call(torch.dot, *args)
    (*batch, rows, inner), dtype = (1,) * (counts[0] == 1) + tuple(infos[0].shape), infos[0].dtype
    *other_batch, other_inner, columns = tuple(infos[1].shape) + (1,) * (counts[1] == 1)
    recorder.shape_use = ShapeUse.SHAPE
    fits = (inner, dtype) == (other_inner, infos[1].dtype) and (
        name != "bmm" or batch == other_batch
    )
    if not fits or 1 not in (rows, inner, columns) or _is_autocast(infos[0].device):
        recorder.stop(f"{MATRICES}, with {name}")
    with recorder:
        left = args[0].unsqueeze(0) if counts[0] == 1 else args[0]
        right = args[1].unsqueeze(1) if counts[1] == 1 else args[1]
        if inner == 1:
            result = left * right
        else:
            wide = compute_dtype(dtype) if dtype.is_floating_point else dtype
            result = (left.to(wide).unsqueeze(-1) * right.to(wide).unsqueeze(-3)).sum(-2).to(dtype)
        if counts[0] == 1:
            return result.squeeze(-2)
        return result.squeeze(-1) if counts[1] == 1 else result


@handles("outer", "ger")
def outer(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = named(args, kwargs, "vec2")
    infos = [recorder.describe(vector) for vector in (args[0], options["vec2"])]
    recorder.shape_use = max(recorder.shape_use, ShapeUse.DIMENSIONS)
    if any(len(info.shape) != 1 for info in infos):
        recorder.stop("it takes the outer product of tensors that are not vectors")
    with recorder:
        return torch.mul(args[0].unsqueeze(1), options["vec2"], out=options.get("out"))


@handles("aminmax")
def aminmax(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    if "out" in kwargs:
        recorder.stop(f"it calls {name} with out=")
    low, high = (recorder.call(func, *args, **kwargs) for func in (torch.amin, torch.amax))
    return torch.return_types.aminmax((low, high))


@handles("var_mean", "std_mean")
def with_mean(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    spread = recorder.call(getattr(torch, name[:3]), *args, **kwargs)
    options = spread_options(args, kwargs)
    return spread, recorder.call(
        torch.mean, args[0], options.get("dim"), options.get("keepdim", False)
    )


@handles("linalg_matrix_norm")
def matrix_norm(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    options = {"ord": "fro", "dim": (-2, -1)} | named(args, kwargs, "ord", "dim", "keepdim")
    return recorder.call(torch.linalg.norm, args[0], **options)


@handles("repeat")
def repeat(recorder: Recorder, name: str, args: Arguments, kwargs: Keywords) -> Any:
    """Along dimensions of size 1, it is a copy of a broadcast."""
    sizes = subject(recorder, args).info.shape
    counts = (*args[1:], *kwargs.values())
    counts = tuple(counts[0]) if counts and isinstance(counts[0], (list, tuple)) else counts
    sizes = (1,) * (len(counts) - len(sizes)) + sizes
    if len(sizes) != len(counts) or any(1 not in pair for pair in zip(sizes, counts)):
        recorder.stop("it repeats several elements in a row")
    with recorder:
        wide = args[0].expand([size * count for size, count in zip(sizes, counts)])
        return wide.clone(memory_format=torch.contiguous_format)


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
