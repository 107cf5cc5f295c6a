"""Optimizers that are each written once, with torch's signatures, state and results.

`rules/` has the optimizers, and `optimizer` their base class. At each step `planner` turns the
groups into a `draft`: jobs for the engine from a `traced` rule, or `direct` calls of the rule.

    rule        what a rule sees, and the one place where it is called
    shared      its sums over all parameters
    matrices    its matrix products
    state       creating state, and finding its keys and shapes
    storing     keeping that state in the form that the storage options ask for
    settings    the traces that are kept for each kind of group
    checks      what a step refuses, above all in the loop
    sorting     which parameters one job can serve
    readings    a group's hyperparameters from one step to the next
    groups      numbers that stay on the device, shown in the groups
    loading     fitting a state dict
    limits      checks of hyperparameters; `signatures` has those of a user's methods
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
