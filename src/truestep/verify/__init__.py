"""Running an optimizer plain, fused and in float64, to see whether they are the same.

verifying   `ts.verify`, and its report
trials      the training runs
comparison  snapshots of each step, and the bounds on their differences
"""

from truestep.verify.comparison import Difference
from truestep.verify.trials import Factory
from truestep.verify.verifying import Verification, verify

__all__ = ["Difference", "Factory", "Verification", "verify"]
