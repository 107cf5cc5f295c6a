"""Weights and state in fewer bytes: masters, stochastic rounding, and narrow or 8-bit state.

An update is written on plain float32 values. `transform` rewrites its program to decode what it
loads and to encode what it stores, so every optimizer gets every form on every back end.

    options     what the user asks for
    analysis    what a program shows about each tensor of the state, with the help of `signs`
    keeper      the form that each entry of the state takes as a result, under which `keys`
    transform   the rewriting, with the formulas of `codes`, `halves` and `noise` on `terms`
    eager       the same formulas on whole tensors, for loads, conversions and the plain loop
    entries     a fused optimizer's state, in which other code finds values in place of codes
    report      how the state is stored, for `ts.explain`
"""

from truestep.precision.analysis import Role, Roles
from truestep.precision.eager import decode, encode
from truestep.precision.keeper import Keeper
from truestep.precision.keys import MASTER, encoded, is_bits, slot_of
from truestep.precision.options import Precision
from truestep.precision.transform import Storage, stored
from truestep.program import BLOCK

__all__ = [
    "BLOCK",
    "MASTER",
    "Keeper",
    "Precision",
    "Role",
    "Roles",
    "Storage",
    "decode",
    "encode",
    "encoded",
    "is_bits",
    "slot_of",
    "stored",
]
