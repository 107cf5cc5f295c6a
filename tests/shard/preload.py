"""What every rank would otherwise import for itself."""

import llvmlite.binding  # noqa: F401
import pytest  # noqa: F401
import pytorch_optimizer  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
import torch_optimizer  # noqa: F401

import truestep  # noqa: F401
