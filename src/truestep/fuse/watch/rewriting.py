"""Rewriting a function's bytecode, so that all that it does to objects goes through hooks.

Bytecode, unlike source, is always there: for a step from `exec`, a notebook or a `.pyc` too. This
is the only file that knows Python's instructions, and an instruction that it does not know is an
error.
"""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from bytecode import Bytecode, CellVar, FreeVar, Instr, Label, TryBegin

from truestep.fuse.watch.carried import carried_variables

Hooks = Mapping[str, Callable[..., Any]]
Steps = list[Any]  # labels, and instructions as tuples of a name and perhaps an argument

NOTHING: Any = object()  # in the place of the NULL that Python pushes beside a callable

# Locals of ours: the first argument of all hooks, and a dict for those on carried variables.
_RUN, _VARIABLES = ".run", ".variables"
_OPERATORS = dict(
    ADD="add", SUBTRACT="sub", MULTIPLY="mul", TRUE_DIVIDE="truediv", FLOOR_DIVIDE="floordiv",
    REMAINDER="mod", MODULO="mod", POWER="pow", MATRIX_MULTIPLY="matmul", LSHIFT="lshift",
    RSHIFT="rshift", AND="and", OR="or", XOR="xor",
)  # fmt: skip
_UNARY = {"UNARY_NEGATIVE": "neg", "UNARY_POSITIVE": "pos", "UNARY_INVERT": "invert"}
# The hook, how many operands it takes, and whether it has a result.
_REPLACED = {
    "BINARY_SUBSCR": ("get_item", 2, True),
    "STORE_SUBSCR": ("set_item", 3, False),
    "DELETE_SUBSCR": ("delete_item", 2, False),
    "STORE_ATTR": ("set_attribute", 2, False),
    "DELETE_ATTR": ("delete_attribute", 1, False),
    "STORE_GLOBAL": ("set_global", 1, False),
    "DELETE_GLOBAL": ("delete_global", 0, False),
    "TO_BOOL": ("truth", 1, True),
}
# The hook that first replaces the instruction's last operand.
_PREPARED = {
    **dict.fromkeys(["GET_ITER", "GET_YIELD_FROM_ITER"], "iterate"),
    **dict.fromkeys(["UNPACK_SEQUENCE", "SET_UPDATE"], "unpack"),
    **dict.fromkeys(["DICT_UPDATE", "DICT_MERGE", "MATCH_SEQUENCE", "MATCH_MAPPING"], "contents"),
    **dict.fromkeys(["SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"], "manage"),
    **dict.fromkeys(["FORMAT_SIMPLE", "CONVERT_VALUE"], "show"),
}
_MAKING = {"BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "MAKE_FUNCTION"}
_UNCHANGED = """
    NOP NOT_TAKEN RESUME GEN_START RETURN_GENERATOR MAKE_CELL COPY_FREE_VARS POP_TOP POP_ITER
    COPY SWAP DUP_TOP DUP_TOP_TWO ROT_TWO ROT_THREE ROT_FOUR ROT_N LOAD_CONST LOAD_SMALL_INT
    LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR LOAD_CLOSURE LOAD_FAST_AND_CLEAR DELETE_FAST
    BUILD_TUPLE BUILD_SLICE BUILD_STRING SET_FUNCTION_ATTRIBUTE FOR_ITER END_FOR RETURN_VALUE
    RETURN_CONST YIELD_VALUE YIELD_FROM SEND END_SEND CLEANUP_THROW JUMP_ABSOLUTE JUMP_FORWARD
    JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
    POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE RAISE_VARARGS RERAISE SETUP_FINALLY POP_BLOCK POP_EXCEPT
    PUSH_EXC_INFO CHECK_EXC_MATCH CHECK_EG_MATCH PREP_RERAISE_STAR JUMP_IF_NOT_EXC_MATCH
    WITH_EXCEPT_START IMPORT_NAME IMPORT_FROM GET_LEN MATCH_KEYS LOAD_BUILD_CLASS
    COPY_DICT_WITHOUT_KEYS CALL_INTRINSIC_2
"""
_KEPT = frozenset(_UNCHANGED.split())


class UnknownInstructionError(Exception):
    pass


def rewrite(code: CodeType, hooks: Hooks) -> CodeType:
    """The code with hooks in it. Nested functions are rewritten only when they are called."""
    bytecode = Bytecode.from_code(code)
    items = [each for item in bytecode for each in _singly(item)]
    rewriter = _Rewriter(code, items, hooks)
    bytecode.clear()
    bytecode.extend(rewriter.run())
    return bytecode.to_code()


@lru_cache(maxsize=256)
def catches_errors(code: CodeType) -> bool:
    """Whether it has an `except` clause anywhere."""
    names = " ".join(instruction.opname for instruction in dis.get_instructions(code))
    return any(mark in names for mark in ("EXC_MATCH", "EG_MATCH", "PUSH_EXC_INFO POP_TOP"))


def _singly(item: Any) -> list[Any]:
    """Newer versions join two instructions on locals into one, and borrow references."""
    if not isinstance(item, Instr) or "FAST" not in item.name:
        return [item]
    names = item.name.replace("FAST_BORROW", "FAST").replace("FAST_LOAD", "FAST LOAD")
    arguments: Any = item.arg if type(item.arg) is tuple else [item.arg]
    pairs = zip(names.replace("FAST_STORE", "FAST STORE").split(), arguments)
    return [Instr(name, argument, location=item.location) for name, argument in pairs]


def _sink(depth: int) -> Steps:
    """Move the top of the stack down, so that it is the last of the `depth` topmost items."""
    if sys.version_info < (3, 11):
        return [("ROT_N", depth)] * (depth > 1)
    return [("SWAP", place) for place in range(depth, 1, -1)]


def _call(count: int) -> Steps:
    """Call the function that lies under `count` arguments on the stack. `count` is at least 1."""
    if sys.version_info < (3, 11):
        return [("CALL_FUNCTION", count)]
    return [*[("PRECALL", count - 1)] * ("PRECALL" in dis.opmap), ("CALL", count - 1)]


def _copy(depth: int) -> Steps:
    if sys.version_info < (3, 11):
        return [*_sink(depth) * (depth - 1), ("DUP_TOP",), *_sink(depth + 1)]
    return [("COPY", depth)]


class _Rewriter:
    def __init__(self, code: CodeType, items: list[Any], hooks: Hooks) -> None:
        self._code, self._items, self._hooks = code, items, hooks
        # A comprehension that runs inline ends by giving its variables their old values, or none.
        saved = {(i.arg, i.location) for i in items if _name(i) == "LOAD_FAST_AND_CLEAR"}
        self._restoring = {
            place
            for place, item in enumerate(items)
            if _name(item) == "STORE_FAST" and (item.arg, item.location) in saved
        }
        self._carried = carried_variables(items, self._restoring)
        self._keywords: tuple[str, ...] = ()

    def run(self) -> Iterator[Any]:
        start = next((p + 1 for p, i in enumerate(self._items) if _name(i) in _STARTS), 0)
        for place, item in enumerate(self._items):
            for step in self._opening() if place == start else ():
                yield Instr(*step, lineno=self._code.co_firstlineno)
            if not isinstance(item, Instr) or item.name in _KEPT or place in self._restoring:
                yield item
                continue
            for step in self._steps(place, item):
                yield Instr(*step, location=item.location) if type(step) is tuple else step

    def _opening(self) -> Steps:
        code = self._code
        steps: Steps = [("LOAD_CONST", self._hooks["current_run"]), ("LOAD_CONST", None)]
        steps += [*_call(1), ("STORE_FAST", _RUN)]
        steps += [("BUILD_MAP", 0), ("STORE_FAST", _VARIABLES)] if self._carried else []
        if code.co_flags & inspect.CO_VARKEYWORDS:
            count = code.co_argcount + code.co_kwonlyargcount
            keywords = self._argument(count + bool(code.co_flags & inspect.CO_VARARGS))
            steps += [keywords, *self._hook("made", 1, result=False)]
        return steps

    def _argument(self, place: int) -> tuple[str, Any]:
        name = self._code.co_varnames[place]
        return (
            ("LOAD_DEREF", CellVar(name)) if name in self._code.co_cellvars else ("LOAD_FAST", name)
        )

    def _hook(self, name: str, operands: int, *details: Any, result: bool = True) -> Steps:
        """Call a hook with the run, the details, and the topmost items of the stack."""
        loads = [("LOAD_CONST", self._hooks[name]), ("LOAD_FAST", _RUN)]
        loads += [("LOAD_CONST", detail) for detail in details]
        steps = [step for load in loads for step in (load, *_sink(operands + 1))]
        return [*steps, *_call(len(loads) - 1 + operands), *[("POP_TOP",)] * (not result)]

    def _steps(self, place: int, item: Instr) -> Steps:
        name, hook = item.name, self._hook
        argument: Any = item.arg
        if name in _REPLACED:
            replacement, operands, result = _REPLACED[name]
            details = [argument] if item.require_arg() else []
            return hook(replacement, operands, *details, result=result)
        if name == "UNPACK_EX":
            starred = [*_copy((argument & 0xFF) + 1), *hook("made", 1, result=False)]
            return [*hook("unpack", 1), item, *starred]
        if name == "MATCH_CLASS":
            has_parts = argument or self._items[place - 1].arg  # by position, or by name
            return [*_copy(3), *hook("match_class", 1, result=False), item] if has_parts else [item]
        if name in _PREPARED:
            return [*hook(_PREPARED[name], 1), item]
        if name in _MAKING:
            return [item, *hook("made", 1)]
        for family in (self._variable, self._calling, self._operator, self._building):
            if (steps := family(place, item, name, argument)) is not None:
                return steps
        raise UnknownInstructionError(name)

    def _variable(self, place: int, item: Instr, name: str, argument: Any) -> Steps | None:
        hook = self._hook
        if name in ("LOAD_FAST", "LOAD_FAST_CHECK", "STORE_FAST"):
            if type(argument) is not str or argument not in self._carried:
                return [item]
            operands = [(_CHECKED_LOAD, argument), ("LOAD_FAST", _VARIABLES)]
            event = "wrote_local" if name == "STORE_FAST" else "read_local"
            return [item, *operands, *hook(event, 2, argument, result=False)]
        if name == "LOAD_DEREF":
            return [
                (_LOAD_CELL, argument),
                *hook("get_cell", 1, getattr(argument, "name", argument)),
            ]
        if name == "STORE_DEREF":
            return [
                (_LOAD_CELL, argument),
                *hook("set_cell", 2, getattr(argument, "name", argument), result=False),
            ]
        if name == "LOAD_NAME":  # in what `eval` is given
            return hook("get_name", 0, argument)
        if name == "DELETE_DEREF" and type(argument) is CellVar:
            return [item]
        if name not in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            return None
        is_called, *_, key = argument if type(argument) is tuple else ("METHOD" in name, argument)
        if name == "LOAD_SUPER_ATTR":
            steps = hook("get_from_super", 3, key)
        elif name != "LOAD_GLOBAL":
            steps = hook("get_attribute", 1, key)
        elif key == "super" and "__class__" in self._code.co_freevars and self._code.co_argcount:
            steps = [("LOAD_DEREF", FreeVar("__class__")), self._argument(0), *hook("get_super", 2)]
        else:
            steps = hook("get_global", 0, key)
        if is_called and name == "LOAD_GLOBAL" and sys.version_info < (3, 13):
            return [("LOAD_CONST", NOTHING), *steps]  # the callable may be an attribute of it
        return [*steps, ("LOAD_CONST", NOTHING)] if is_called else steps

    def _calling(self, place: int, item: Instr, name: str, argument: Any) -> Steps | None:
        if name == "KW_NAMES":
            self._keywords = argument
        if name in ("KW_NAMES", "PRECALL"):
            return []
        if name == "PUSH_NULL":
            return [("LOAD_CONST", NOTHING)]
        if not name.startswith("CALL") or "INTRINSIC" in name:
            return None
        following = (i for i in self._items[place + 1 :] if isinstance(i, Instr))
        is_unused = _name(next(following, None)) == "POP_TOP"
        count = 1 - item.stack_effect()
        if name == "CALL_FUNCTION_EX":
            return self._hook("call_unpacked", count, is_unused)
        if name in ("CALL_KW", "CALL_FUNCTION_KW"):
            return self._hook("call_with_keywords", count, is_unused)
        keywords, self._keywords = self._keywords, ()
        return self._hook("call", argument + 1 + (name != "CALL_FUNCTION"), is_unused, keywords)

    def _operator(self, place: int, item: Instr, name: str, argument: Any) -> Steps | None:
        hook = self._hook
        if name == "BINARY_OP" and argument.name == "SUBSCR":
            return hook("get_item", 2)
        if name == "BINARY_OP":
            name = argument.name if argument.name.startswith("INPLACE") else f"_{argument.name}"
        prefix, _, operator = name.partition("_")
        if operator in _OPERATORS and prefix in ("", "BINARY", "INPLACE"):
            return hook("binary", 2, "i" * (prefix == "INPLACE") + _OPERATORS[operator])
        if name == "BINARY_SLICE":
            return [("BUILD_SLICE", 2), *hook("get_item", 2)]
        if name == "STORE_SLICE":
            return [("BUILD_SLICE", 2), *hook("set_item", 3, result=False)]
        if name == "COMPARE_OP":
            comparison, _, cast = argument.name.partition("_")
            return hook("binary", 2, comparison.lower()) + (hook("truth", 1) if cast else [])
        if name in ("IS_OP", "CONTAINS_OP"):
            return hook("identical" if name == "IS_OP" else "contains", 2, bool(argument))
        if name == "CALL_INTRINSIC_1":
            name = argument.name.removeprefix("INTRINSIC_")
            if name == "STOPITERATION_ERROR":
                return [item]
        if name in _UNARY:
            return hook("unary", 1, _UNARY[name])
        if name == "LIST_TO_TUPLE":
            return hook("as_tuple", 1)
        if name.endswith("OR_POP"):
            jump = "POP_JUMP_FORWARD" if "POP_JUMP_FORWARD_IF_TRUE" in dis.opmap else "POP_JUMP"
            jump = f"{jump}_IF_{name.split('_')[2]}"
            return [*_copy(1), *hook("truth", 1), (jump, argument), ("POP_TOP",)]
        if name == "UNARY_NOT" or (name.startswith("POP_JUMP") and name.endswith(_OUTCOMES)):
            is_bool = _name(self._items[place - 1]) in ("IS_OP", "CONTAINS_OP")
            return [item] if is_bool or "TO_BOOL" in dis.opmap else [*hook("truth", 1), item]
        return None

    def _building(self, place: int, item: Instr, name: str, argument: Any) -> Steps | None:
        hook = self._hook
        if name in ("LIST_APPEND", "LIST_EXTEND"):
            return [*_copy(argument + 1), *hook(name[5:].lower(), 2, result=False)]
        if name == "SET_ADD":
            return [*_copy(argument + 1), *hook("add_member", 2, result=False)]
        if name == "MAP_ADD":
            return [*_copy(argument + 2), *hook("add_item", 3, result=False)]
        if name == "FORMAT_WITH_SPEC" or (name == "FORMAT_VALUE" and argument & 4):
            return [*_sink(2), *hook("show", 1), *_sink(2), item]
        return [*hook("show", 1), item] if name == "FORMAT_VALUE" else None


def _name(item: Instr | Label | TryBegin | None) -> str:
    return getattr(item, "name", "")


_STARTS = ("RESUME", "GEN_START")
_OUTCOMES = ("TRUE", "FALSE")
_CHECKED_LOAD = "LOAD_FAST_CHECK" if "LOAD_FAST_CHECK" in dis.opmap else "LOAD_FAST"
_LOAD_CELL = "LOAD_CLOSURE" if sys.version_info < (3, 13) else "LOAD_FAST"
