"""What the hooks say when a step pays or falls back. `errors.py` has the reasons that others share.

A reason must be true of every step that can reach it. Where it is not, add another.
"""

from truestep.fuse.errors import BY_GROUP_OR_ATTRIBUTE, Reason

_IN_TURN = "handle one parameter at a time, in a plain loop over param_groups"
_BESIDE_THE_LOOP = "do that once, before or after the loop"
_OUTSIDE = "do that before or after the call of step"
_FROM_GROUPS = "loop over param_groups at each step"

# Why a sample of the parameters cannot stand for all of them.
IDENTITY = Reason(
    "it looks at the identity of a tensor or its state, which tells parameters apart",
    f"take the parameters from param_groups, and not from the model; or {BY_GROUP_OR_ATTRIBUTE}",
)
ATTRIBUTES = Reason(
    "it tells parameters apart by an attribute of a gradient or of the state",
    "put the attribute on the parameter",
)
PART_OF_LIST = Reason(
    "it uses a list that has items for only some of the parameters that are alike",
    BY_GROUP_OR_ATTRIBUTE,
)
AS_A_WHOLE = Reason("it uses a collection with an item for each parameter as a whole", _IN_TURN)
WHOLE_STATE = Reason("it reads or changes the optimizer's state as a whole", _IN_TURN)
STATE_ORDER = Reason(
    "it goes through the whole state, where the parameters have another order than in the groups",
    _FROM_GROUPS,
)
STATE_FROM_OUTSIDE = Reason(
    "it reaches a dict or a list of a parameter's state other than through state[p]",
    "take it from state[p], in that parameter's turn",
    may_follow_a_branch=True,
)
UNLIKE_LISTS = Reason(
    "it pairs items of the parameters with others that are not known to line up",
    "pair only lists that it has filled in the same loop, and no generators",
)
COUNTS_GENERATOR = Reason(
    "it passes a generator over the parameters to {}, which goes by their positions",
    "put list(...) around the generator",
)
OTHER_START = Reason(
    "it numbers the parameters from another start than 0", "leave out the start of enumerate"
)
INTERLEAVED = Reason(
    "it nests, resumes or shares a loop over the parameters",
    "compute what needs all parameters before the loop, and start each loop from a list",
)
OTHER_KEY = Reason("it mixes parameters and other keys in one dict", "use two dicts")
LOCALS = Reason(
    "it calls locals(), vars() or eval(), which hides what it does with its variables",
    "name the variables, or pass a dict of them to eval",
)
KEEPS_PARAMETERS = Reason(
    "it stores or returns a parameter or its state, outside of the groups", _FROM_GROUPS
)
CHANGES_SHARED = Reason(
    "it changes something that the parameters share, for more than one of them",
    "change shared values before or after the loop, and keep each parameter's own in state[p]",
    may_follow_a_branch=True,
)
ADDS_KEYS = Reason(
    "it adds more than one key to a dict inside a loop over the parameters",
    "give the dict all its keys before the loop",
    may_follow_a_branch=True,
)
UNFINISHED = Reason(
    "it looks at a total or a list while a loop over the parameters is still adding to it, and so "
    "tells them apart by carrying a value from one to the next",
    "use it only after that loop, and keep each parameter's own counter in state[p]",
    may_follow_a_branch=True,
)
UNEVEN_TOTAL = Reason(
    "a total starts inside the loop, is stored before that is over, or does not take a term from "
    "each parameter in turn",
    "make the total and the object that holds it before the loop, and use it after the loop",
)
AFTER_BRANCH = Reason(
    "it branches on the data, and then reads what one parameter's turn has left, outside that turn",
    "keep what the parameters share in the group, or use torch.where in place of the branch",
    may_follow_a_branch=True,
)
CLOCK_IN_LOOP = Reason(
    "it reads the clock inside a loop over the parameters",
    _BESIDE_THE_LOOP,
    may_follow_a_branch=True,
)
CHANGES_LIST = Reason("it changes a list of parameters", _OUTSIDE)

# Why each number must be measured.
WHICH_EXTREME = Reason(
    "it takes Python's max or min over the parameters, where it matters which argument is returned",
    "call .item() on each tensor first, or use torch.stack(...).max()",
)
DTYPE_OF_SUM = Reason(
    "it sums tensors of {} over the parameters", "convert them to int64 or to a float first"
)
NOT_FINITE = Reason(
    "a total over the parameters is not finite, in a step that may stop before it gets there",
    "pass skip_nonfinite=True to ts.fuse, if the gradients are the cause",
)

# Why the step cannot be recorded without changing something.
EFFECT = Reason(
    "it calls {}, which may have an effect that can be neither repeated nor put off", _OUTSIDE
)
CAUGHT_EFFECT = Reason(
    "it calls {}, which cannot be put off where the step may catch its error",
    "move the call out of any function with an except clause, and out of contextlib.suppress",
)
AFTER_OUTPUT = Reason("it calls {}, whose answer may depend on its own earlier output", _OUTSIDE)
OUTSIDE_ITERATOR = Reason(
    "it advances a {} from outside, which cannot be wound back",
    "count the steps, and compute the value from that count",
)
KEEPS_ITERATOR = Reason("it stores or returns an iterator", "keep a list in its place")
KEEPS_CALLBACK = Reason(
    "it keeps a function that native code has handed back", "keep the function itself"
)
SHARED_STATE = Reason(
    "it keeps a {} both in a parameter's state and outside of it", "keep a copy in one of the two"
)
SENTINEL = Reason("it calls iter with a sentinel", "use a while loop")
TENSOR_ATTRIBUTE = Reason("it sets an attribute of a tensor", "keep that value in state[p]")
SENDS_TENSOR = Reason(
    "it passes a parameter's data as a tensor to a logger, a queue or native code",
    "add up the numbers in the loop, and pass .item() of their total after it",
)
SENDS_CHANGED = Reason(
    "it passes native code an object that it has changed, or that may lead to one",
    "pass only the values that are needed, or make the change after that call",
)
COPIES_CHANGED = Reason("it copies a {} that it has changed", "make the copy before the change")
MATCHES_CHANGED = Reason(
    "it matches an object that it has changed against a class pattern",
    "use isinstance, and read the attributes",
)
CACHED_CHANGED = Reason(
    "it calls a cached function that may read what the step has changed",
    "pass those values as arguments, or remove the cache",
)
UNCOPIABLE = Reason(
    "it writes to a numpy array in a way that cannot be held back",
    "assign to items of a plain array of numbers that owns its memory",
)
COMPILED = Reason("it calls a compiled function", "call the function uncompiled")
INNER_HOOKS = Reason(
    "it calls the step of an optimizer whose step hooks would have to run",
    "register the hooks on the outer optimizer alone",
)
OURS = Reason(
    "it calls one of truestep's own optimizers or functions, which cannot be recorded", _OUTSIDE
)
ADDS_GROUP = Reason("it adds a parameter group", _OUTSIDE)
MAKES_OPTIMIZER = Reason("it makes an optimizer", _OUTSIDE)
REPLACES_STATE = Reason("it replaces an optimizer's state", _OUTSIDE)
AUTOCAST = Reason(
    "it runs under autocast, which changes what is done to 16-bit tensors",
    "call step outside of the autocast block",
)
OTHER_GROUPS = Reason(
    "it holds an optimizer whose groups divide the parameters otherwise than its own",
    "give the outer optimizer the same groups as those that it holds",
)
