"""Checking saved entries against live objects, and adding the work of loading them to the plan.

`keys` finds each object's entry. `weights`, `optimizers` and `objects` each handle their kinds.
For an optimizer, `pairing` matches parameters and groups, `state` checks the saved tensors, and
`widths` and `blocks` convert 8-bit and 16-bit state. Then `installing` puts the state in, for which
`groups` merges the hyperparameters and `loaders` knows what `load_state_dict` will do.
`fingerprints`, `growth` and `quantized` serve tensors that are frozen, have grown, or have 4 bits.
`probing` finds what the state of a grown tensor starts as.
"""
