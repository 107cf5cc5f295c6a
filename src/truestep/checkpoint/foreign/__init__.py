"""Other tools' checkpoints.

`files`, `trainer` and `distributed` read each format into plain dicts, and `imported` makes
entries of those. A plain dict does not say what it is, so the object that it is loaded into
decides: `weights` reads it as a model's or an average's, and `optimizers` (with `fairscale`) as an
optimizer's.
"""
