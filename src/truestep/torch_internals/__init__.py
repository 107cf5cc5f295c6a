"""Every use of torch's private API, one module a subject.

Each has a test in `tests/torch_internals` that fails when torch changes what it relies on.
"""
