from truestep.torch_internals.callers import is_called_from


def outer(module, function):
    return (lambda: is_called_from(module, function))()


def test_a_caller_is_known_by_its_module_and_its_name():
    assert outer(__name__, "outer")
    assert not outer("torch", "outer") and not outer(__name__, "other")
