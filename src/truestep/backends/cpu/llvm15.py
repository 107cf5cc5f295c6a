"""What LLVM 15 lacks. It comes with llvmlite 0.44, which numba 0.61 requires."""

import re

import llvmlite.binding as llvm

_TYPE = r"<\d+ x \w+>|\w+"
_EXTREME = re.compile(rf"(%\S+) = call ({_TYPE}) @llvm\.(max|min)imum\.\w+\(\2 (.+), \2 (.+)\)")
_SPLAT = re.compile(r"(<(\d+) x \w+>)|splat \((\w+ \S+?)\)")
_INTRINSIC = re.compile(rf"call ({_TYPE}) (@llvm\.[\w.]+)\((.*)\)")


def create_context() -> llvm.ContextRef:
    """One that knows `ptr`, whatever other users of llvmlite in this process have chosen."""
    return llvm.ContextRef(llvm.ffi.lib.LLVMPY_ContextCreate(True))


def translated(source: str) -> str:
    """With `maximum`, `minimum` and `splat` spelled out, and each intrinsic declared."""
    source = _EXTREME.sub(_select, source)
    declarations = {}
    for result, name, operands in _INTRINSIC.findall(source):
        if not re.search(rf"^declare .* {re.escape(name)}\(", source, re.MULTILINE):
            types = re.findall(rf"(?:^|, )({_TYPE}) ", re.sub(r"<[a-z][^>]*>", "", operands))
            declarations[name] = f"declare {result} {name}({', '.join(types)})"
    return "\n".join([*map(_without_splats, source.splitlines()), *declarations.values()])


def _select(call: re.Match[str]) -> str:
    name, kind, extreme, a, b = call.groups()
    flags = re.sub(r"float|double", "i1", kind)
    return (
        f"{name}.wins = fcmp {'ogt' if extreme == 'max' else 'olt'} {kind} {a}, {b}\n"
        f"{name}.nan = fcmp uno {kind} {a}, {a}\n"
        f"{name}.first = or {flags} {name}.wins, {name}.nan\n"
        f"{name} = select {flags} {name}.first, {kind} {a}, {kind} {b}"
    )


def _without_splats(line: str) -> str:
    lanes = 0  # of the vector type that was named last

    def spelled(found: re.Match[str]) -> str:
        nonlocal lanes
        vector, count, item = found.groups()
        lanes = int(count or lanes)
        return vector or f"<{', '.join([item] * lanes)}>"

    return _SPLAT.sub(spelled, line)
