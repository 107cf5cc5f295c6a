"""What every rank would otherwise import for itself."""

import atexit
import gc

import llvmlite.binding  # noqa: F401
import pytest  # noqa: F401
import pytorch_optimizer  # noqa: F401
import torch._dynamo
import torch.distributed.fsdp  # noqa: F401
import torch_optimizer  # noqa: F401

import truestep  # noqa: F401

# Otherwise each rank's full collections would walk, and so copy, all of these modules' objects.
gc.freeze()
atexit.register(gc.unfreeze)  # Triton would report its objects as leaked.
