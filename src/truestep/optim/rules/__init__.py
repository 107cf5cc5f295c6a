"""The built-in optimizers: a rule and a signature each."""
