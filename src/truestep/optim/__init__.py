"""Optimizers that are each written once, with torch's signatures, state and results.

`rules/` has the optimizers, and `optimizer` their base class. At each step `planner` turns
its groups into work: jobs for the engine from a `traced` rule, or `direct` calls of the rule. Both
go through `rule`, which adds `maximize` and the options of `precision`. `state` creates state,
`loading` fits a state dict, `limits` checks hyperparameters, and `signatures` a user's methods.
`shared` has a rule's sums over
all parameters, and `groups` shows numbers that stay on the device in the parameter groups.
"""

from truestep.optim.optimizer import RuleOptimizer
from truestep.optim.rules.adadelta import Adadelta
from truestep.optim.rules.adafactor import Adafactor
from truestep.optim.rules.adagrad import Adagrad
from truestep.optim.rules.adam import Adam, AdamW
from truestep.optim.rules.adamax import Adamax
from truestep.optim.rules.adan import Adan
from truestep.optim.rules.ademamix import AdEMAMix
from truestep.optim.rules.asgd import ASGD
from truestep.optim.rules.lamb import Lamb
from truestep.optim.rules.lars import Lars
from truestep.optim.rules.lion import Lion
from truestep.optim.rules.muon import Muon
from truestep.optim.rules.nadam import NAdam
from truestep.optim.rules.prodigy import Prodigy
from truestep.optim.rules.radam import RAdam
from truestep.optim.rules.rmsprop import RMSprop
from truestep.optim.rules.rprop import Rprop
from truestep.optim.rules.sgd import SGD

__all__ = [
    "ASGD",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "Lamb",
    "Lars",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "Rprop",
    "RuleOptimizer",
]
