"""`ts.step_in_backward`: one step, taken bucket by bucket while backward runs.

`block` is the context manager: it collects complete gradients into buckets, and hands each bucket
to the engine's `Step`. `rules` and `fused` make the jobs of a bucket for the two kinds of
optimizer. `refusals` lists what cannot be stepped this way, `aliases` finds the weights that
backward still needs, and `stale` catches a recomputation from a weight that has been stepped.
"""

from truestep.backward.block import step_in_backward

__all__ = ["step_in_backward"]
