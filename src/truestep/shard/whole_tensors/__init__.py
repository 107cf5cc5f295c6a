"""A step that is no program, such as Muon's: each rank holds the state of whole tensors.

- `step`: preparing the state for the optimizer's own step, running it, and tidying up.
- `dispatch`: the dispatch mode that runs each of its operations on one rank.
- `blocks`: the record of which rank has the current values of which memory.
"""

from truestep.shard.whole_tensors.step import WholeTensorStep

__all__ = ["WholeTensorStep"]
