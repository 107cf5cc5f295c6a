"""Every use of torch's private API, one module a subject. They can be read in any order.

    tensors        memory_layout, conversion, subclasses, foreach, autograd
    modules        modules, state_dicts
    optimizers     optimizers, step_hooks
    dispatch       modes, operators, recording, dynamo
    the process    distributed, join, libraries, profiler, callers

Each has a test in `tests/torch_internals` that fails when torch changes what it relies on, and
`tests/test_design.py` fails when a private name of torch appears in any other package.
"""
