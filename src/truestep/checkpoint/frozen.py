"""Fingerprints, which stand for the frozen parameters in a save with `trainable_only`."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep import names
from truestep.checkpoint.instances import is_hollow, record_of
from truestep.checkpoint.storage.memory import DTYPE_NAMES, stream, why_unsupported
from truestep.checkpoint.storage.nested import tensors_in
from truestep.checkpoint.storage.pieces import is_sharded
from truestep.checkpoint.storage.threads import run_all
from truestep.torch_internals.distributed import is_dtensor

DIGEST = "<sha256>"


def is_fingerprint(value: Any) -> bool:
    return type(value) is dict and DIGEST in value


def without_frozen(state: Mapping[str, Any], module: nn.Module) -> dict[str, Any]:
    """A module's state, with fingerprints for its frozen parameters and for their parts.

    A quantized weight has parts, such as "weight.absmax".
    """
    frozen = _frozen(module)
    chosen = {
        name: value
        for name, value in state.items()
        if isinstance(value, Tensor) and any(prefix in frozen for prefix in _prefixes(name))
    }
    return dict(state) | fingerprints(chosen)


def without_frozen_averages(
    averages: list[dict[str, Any]], module: nn.Module
) -> list[dict[str, Any]]:
    """The averages, with the fingerprint of a frozen parameter for each that still equals it."""
    found = fingerprints(
        {
            name: p
            for name, p in _frozen(module).items()
            if all(_equals(average.get(name), p) for average in averages)
        }
    )
    return [average | found for average in averages]


def fingerprints(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """A hash, shape and dtype for each named tensor whose values can be read.

    If any tensor is a DTensor, all ranks must call this.
    """
    digests: dict[int, str] = {}

    def work(tensor: Tensor) -> None:
        whole = tensor.detach().full_tensor() if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]
        parts = [part for _, part in tensors_in(record_of(whole))] if is_hollow(whole) else [whole]
        if not any(map(why_unsupported, parts)):
            digest = hashlib.sha256()
            for view in (view for part in parts for view in stream(part)):
                digest.update(view)
            digests[id(tensor)] = digest.hexdigest()

    on_host = []
    for tensor in {id(tensor): tensor for tensor in tensors.values()}.values():
        # Collectives keep their order, and copies from a device stay on the caller's stream.
        if tensor.is_cpu and not is_dtensor(tensor):
            on_host.append(tensor)
        else:
            work(tensor)
    run_all(work, on_host)
    return {
        name: {DIGEST: digests[id(t)], "shape": list(t.shape), "dtype": DTYPE_NAMES[t.dtype]}
        for name, t in tensors.items()
        if id(t) in digests
    }


def _frozen(module: nn.Module) -> dict[str, Tensor]:
    parameters = names.named_tensors(module, buffers=False)
    return {name: p for name, p in parameters.items() if not p.requires_grad}


def _prefixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts), 0, -1)]


def _equals(average: Any, parameter: Tensor) -> bool:
    if not isinstance(average, Tensor) or is_sharded(average) or is_hollow(parameter):
        return False
    return torch.equal(average, parameter.detach().to(average.device, average.dtype))
