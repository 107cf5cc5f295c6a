"""CUDA graph capture, imitated on the CPU for kernels that run in Triton's interpreter.

As in a real graph, captured work does not run until a replay, Python is not replayed, nothing can
be read on the host, and memory from outside the graph is known by its address and not kept alive.
"""

import ctypes
from contextlib import contextmanager

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from truestep.backends.triton import uploads
from truestep.backends.triton.kernels import Kernels
from truestep.engine import capture, stepper

ON_THE_HOST = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default}
WITHOUT_TENSORS = {torch.ops.aten.promote_types.default, torch.ops.aten.can_cast.default}


class Capturing(uploads.Interpreted):
    def capturing(self):
        return capture.is_capturing()

    def pinned(self, size):
        assert not self.capturing(), "pinned memory was allocated during a capture"
        return super().pinned(size)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes = []
        self.pool = {}
        self.borrowed = []

    @contextmanager
    def capture(self):
        launch = Kernels.launch

        def record(*call):
            self.nodes.append((launch, self.by_address(call), {}, None))

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            patch.setattr(capture, "is_captured", lambda device: True)
            patch.setattr(stepper, "dispatch_mode_active", lambda: False)
            patch.setattr(Kernels, "launch", record)
            with self:
                yield

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert function not in ON_THE_HOST, f"{function} is not permitted during a capture"
        if function.is_view or function.namespace == "profiler" or function in WITHOUT_TENSORS:
            return function(*args, **kwargs)
        call = (function, *self.by_address((args, kwargs)))
        if function._schema.is_mutable:
            self.nodes.append((*call, None))
            return kwargs.get("out", args[0]) if function._schema.returns else None
        made = function(*args, **kwargs)
        for tensor in tree_leaves(made):
            self.pool[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        self.nodes.append((*call, self.by_address(made)))
        return made

    def by_address(self, tree):
        def alias(tensor):
            storage = tensor.untyped_storage()
            if not storage.nbytes():
                return tensor
            if storage.data_ptr() not in self.pool:
                self.borrowed.append(StorageWeakRef(storage))
            memory = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            with torch._C._DisableTorchDispatch():
                flat = torch.frombuffer(memory, dtype=tensor.dtype)
                return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        def inside(item):
            if type(item) in (list, tuple):
                return type(item)(map(inside, item))
            return tree_map_only(torch.Tensor, alias, item)

        return inside(tree)

    def replay(self):
        assert not any(storage.expired() for storage in self.borrowed), "it reads freed memory"
        for function, args, kwargs, outputs in self.nodes:
            made = function(*args, **kwargs)
            if outputs is not None:
                for output, value in zip(tree_leaves(outputs), tree_leaves(made)):
                    output.copy_(value)
