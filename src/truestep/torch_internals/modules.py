"""Where a module keeps its tensors and children, and which modules only wrap another."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
unsaved_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

# Classes go by their paths, because importing torch._dynamo takes a second.
_WRAPPERS = {
    "module": {
        "torch.nn.parallel.distributed.DistributedDataParallel",
        "torch.nn.parallel.data_parallel.DataParallel",
    },
    "_orig_mod": {"torch._dynamo.eval_frame.OptimizedModule"},
    "_checkpoint_wrapped_module": {
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper"
    },
    "_fsdp_wrapped_module": {
        "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
    },
}
_FSDP2 = (
    "torch.distributed.fsdp.FSDPModule",
    "torch.distributed.fsdp._fully_shard._fully_shard.FSDPModule",
)

WRAPPED_CHILD_NAMES = frozenset(_WRAPPERS)
# In a name whose model is not at hand, these can only be a wrapper's; "module" may be the user's.
PRIVATE_CHILD_NAMES = WRAPPED_CHILD_NAMES - {"module"}


def wrapped_child(module: nn.Module) -> str | None:
    """The name of the child that `module` stands in for, or None if it is not a wrapper."""
    children = children_of(module)
    for name, classes in _WRAPPERS.items():
        if name in children and not classes.isdisjoint(_class_paths(module)):
            return name
    return None


def is_fsdp1(module: nn.Module) -> bool:
    return wrapped_child(module) == "_fsdp_wrapped_module"


def is_fsdp2(module: nn.Module) -> bool:
    return not _class_paths(module).isdisjoint(_FSDP2)


def before_each_load(module: nn.Module, hook: Callable[..., None]) -> RemovableHandle:
    """Register a load pre-hook, even on a scripted module, which blocks the public method."""
    return nn.Module._register_load_state_dict_pre_hook(module, hook, with_module=True)


def is_assigning(metadata: Any) -> bool:
    """Whether the load whose hook was given this metadata has `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


def reshard(modules: Iterable[nn.Module]) -> None:
    """Have FSDP2 register its shards again: a forward without a backward leaves gathered copies."""
    for module in modules:
        if hasattr(type(module), "reshard") and is_fsdp2(module):
            module.reshard()  # type: ignore[operator]


def _class_paths(module: nn.Module) -> set[str]:
    return {f"{cls.__module__}.{cls.__name__}" for cls in type(module).__mro__}
