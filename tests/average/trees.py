"""Random module trees, and changes that keep their names but not their order or their ties."""

import torch
from torch import nn


def every_name(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )


def random_tree(rng):
    """Parameters are called p0, p1, ... and buffers b0, b1, ...; many have one shape."""
    torch.manual_seed(rng.randrange(1000))
    modules = [nn.Module()]
    for index in range(5):
        child = nn.Module()
        rng.choice(modules).add_module(f"m{index}", child)
        modules.append(child)
        for number in range(rng.randint(1, 3)):
            child.register_parameter(f"p{number}", nn.Parameter(torch.randn(rng.choice([3, 37]))))
            child.register_buffer(f"b{number}", torch.randn(rng.choice([3, 37])))
    return modules[0]


@torch.no_grad()
def disturb(model):
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_floating_point():
            tensor.add_(torch.randn_like(tensor))


def rearrange(model, rng, expected):
    """Make one change. A name that is tied to another takes over its entry in `expected`."""
    named = every_name(model)
    name = rng.choice(sorted(named))
    path, _, attribute = name.rpartition(".")
    owner, tensor = model.get_submodule(path), named[name]
    is_parameter = isinstance(tensor, nn.Parameter)
    change = rng.choice(["reorder", "register again", "untie", "tie", "tie"])
    if change == "reorder":
        parent_path, _, child = path.rpartition(".")
        parent = model.get_submodule(parent_path)
        delattr(parent, child)
        parent.add_module(child, owner)
        return
    if change == "untie":
        tensor = nn.Parameter(tensor.detach().clone()) if is_parameter else tensor.clone()
    if change == "tie":
        alike = [n for n, t in named.items() if (type(t), t.shape) == (type(tensor), tensor.shape)]
        source = rng.choice(sorted(alike))
        tensor = named[source]
        if expected:
            expected[name] = expected[source]
    delattr(owner, attribute)
    (owner.register_parameter if is_parameter else owner.register_buffer)(attribute, tensor)
