"""CUDA's maths library for Triton's interpreter, which has none."""

from collections.abc import Callable

import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from truestep.program import OPERATIONS


class Libdevice:
    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        if name not in OPERATIONS:
            raise AttributeError(name)

        def call(*operands: tl.tensor) -> tl.tensor:
            values = OPERATIONS[name].torch(
                *(torch.from_numpy(x.handle.data.copy()) for x in operands)
            )
            return tl.tensor(TensorHandle(values.numpy(), operands[0].dtype), operands[0].type)

        return call
