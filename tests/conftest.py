import os

import torch

# Triton reads this as it is imported, which torch and transformers may do before any test runs.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
