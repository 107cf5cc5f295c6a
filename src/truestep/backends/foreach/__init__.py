"""Programs in plain torch, for any device. Read in this order:

- `calls`: a pass as calls of torch's functions, such as `lerp` and `addcdiv`.
- `reuse`: which of those calls can work in place.
- `slices`: the tensors in portions of a bounded size, so that temporaries stay small.
- `scalars`: the values that are one number for each tensor.
- `sweep`: making the calls of one pass, a slice at a time.
- `launch`: the entry point, which runs the passes and stores the counters.

Nothing computes on the results of `split` or `unbind`: on the `lazy` device they are CPU tensors
that claim to be lazy.
"""

from truestep.backends.foreach.launch import Sliced

__all__ = ["Sliced"]
