"""How an optimizer's last step ran, tensor by tensor."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from truestep.engine import GENERATED, Outcome, behind_proxies, parameter_names, stepper_of
from truestep.errors import TruestepError
from truestep.names import named_tensors
from truestep.optim import RuleOptimizer
from truestep.precision.report import StateReport, state_reports
from truestep.program import Program, schedule
from truestep.program.calls import parts_of
from truestep.shard.sharding import Sharding


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    elements: int
    backend: str  # "cpu" or "triton" for generated kernels; else "foreach", "loop" or "original"
    passes: int | None  # over its elements, where the step was a program
    reason: str  # why no kernel ran


@dataclass(frozen=True)
class Report:
    """What `explain` found. It prints as a table, in which alike tensors share a line."""

    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...] = ()
    _outcomes: tuple[Outcome, ...] = field(default=(), repr=False, compare=False)
    state: tuple[StateReport, ...] = ()
    state_bytes: float = 0.0  # on this rank, for each element of the optimizer's parameters
    _shows_state: bool = field(default=False, repr=False, compare=False)

    @property
    def fused_fraction(self) -> float:
        """The share of the updated elements that went through generated kernels."""
        total = sum(tensor.elements for tensor in self.tensors)
        fused = sum(tensor.elements for tensor in self.tensors if tensor.backend in GENERATED)
        return fused / total if total else 0.0

    @property
    def backend(self) -> str | None:
        """The back end that updated the most elements."""
        elements: Counter[str] = Counter()
        for tensor in self.tensors:
            elements[tensor.backend] += tensor.elements
        return max(elements, key=elements.__getitem__, default=None)

    @property
    def reasons(self) -> tuple[str, ...]:
        """Each reason why some tensor did not run on a kernel."""
        return tuple(dict.fromkeys(tensor.reason for tensor in self.tensors if tensor.reason))

    @property
    def program(self) -> str:
        """The programs that ran, as text."""
        programs = dict.fromkeys(outcome.program for outcome in self._outcomes if outcome.program)
        return "\n\n".join(map(str, programs))

    @property
    def code(self) -> str:
        """The generated code that ran: LLVM assembly or Triton source."""
        sources = {o.program: o.source for o in self._outcomes if o.backend in GENERATED}
        return "\n\n".join(source() for source in sources.values() if source)

    def __str__(self) -> str:
        if not self.tensors:
            return "\n".join(
                ["No step has run here yet, or the last updated nothing.", *self.notes]
            )
        alike: dict[tuple[object, ...], list[TensorReport]] = {}
        for index, t in enumerate(self.tensors):
            key = (t.backend, t.passes, t.reason, t.shape if len(self.tensors) > 40 else index)
            alike.setdefault(key, []).append(t)
        rows = [("tensor", "shape", "elements", "back end", "passes", "why no kernel")]
        for first, *rest in alike.values():
            name = first.name + (f" and {len(rest)} more" if rest else "")
            elements = f"{first.elements + sum(t.elements for t in rest):,}"
            passes = "" if first.passes is None else str(first.passes)
            rows.append((name, str(first.shape), elements, first.backend, passes, first.reason))
        share = f"{self.fused_fraction:.1%} of the updated elements went through generated kernels."
        return "\n".join([*_table(rows), share, *self.notes, *self._state_lines()])

    __repr__ = __str__

    def _state_lines(self) -> list[str]:
        if not self._shows_state:
            return []
        rows = [("state", "stored as", "tensors", "bytes", "why not narrower")]
        rows += [(s.key, s.encoding, str(s.tensors), f"{s.bytes:,}", s.reason) for s in self.state]
        return ["", *_table(rows), f"The state takes {self.state_bytes:.2f} bytes a parameter."]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def explain(optimizer: torch.optim.Optimizer, model: torch.nn.Module | None = None) -> Report:
    """Report how the last step ran: which tensors were on kernels, and why any were not.

    Args:
        optimizer: One from `ts.optim`, `ts.fuse` or `ts.shard`, or a framework's wrapper of it.
        model: Gives the tensors their names, if the optimizer was built without them.

    Returns:
        A report that prints as a table. `fused_fraction` is the share of the elements that ran on
        kernels, and `reasons` explains the rest. `program` and `code` show what was generated.
        `state` says how each key of the state is stored, and `state_bytes` is their sum for each
        element of the parameters.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = ts.optim.SGD(model.named_parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> report = ts.explain(optimizer)
        >>> report.fused_fraction, [tensor.name for tensor in report.tensors]
        (1.0, ['weight', 'bias'])
    """
    optimizer = behind_proxies(optimizer)
    stepper = stepper_of(optimizer)
    if stepper is None:
        raise TruestepError(
            f"{type(optimizer).__name__} does not run through truestep; "
            "pass it to ts.fuse, or use an optimizer of ts.optim."
        )
    names = parameter_names(optimizer)
    order = {key: place for place, key in enumerate(names)}
    if model is not None:
        names |= {id(tensor): name for name, tensor in reversed(named_tensors(model).items())}
    found = stepper.outcomes() if stepper.outcomes else ()
    outcomes = tuple(sorted(found, key=lambda o: order.get(id(o.parameter), len(order))))
    tensors = tuple(
        TensorReport(
            names.get(id(o.parameter), "(no longer in the optimizer)"),
            tuple(o.parameter.shape),
            o.elements,
            o.backend,
            _passes(o.program) if o.program else None,
            o.reason,
        )
        for o in outcomes
    )
    sharing = stepper.share.notes() if isinstance(stepper.share, Sharding) else ()
    owner = getattr(stepper.share, "optimizer", optimizer)
    states, has_options = list(_states(owner)), _has_storage_options(owner)
    state = state_reports(states)
    elements = sum(p.numel() for group in owner.param_groups for p in group["params"])
    state_bytes = sum(each.bytes for each in state) / max(elements, 1)
    return Report(tensors, (*stepper.notes, *sharing), outcomes, state, state_bytes, has_options)


def _passes(program: Program) -> int:
    return sum(len(schedule(part.program).passes) for part in parts_of(program))


def _states(optimizer: Any) -> Iterator[tuple[Any, Mapping[Any, str]]]:
    """Each parameter's entries, with the reasons why some are no narrower."""
    for group in optimizer.param_groups:
        reasons = _storing(optimizer, group).reasons
        for parameter in group["params"]:
            yield optimizer.state.get(parameter), reasons.get(id(parameter), {})


def _has_storage_options(optimizer: Any) -> bool:
    return any(_storing(optimizer, group).reasons for group in optimizer.param_groups)


def _storing(optimizer: Any, group: Any) -> Any:
    if isinstance(optimizer, RuleOptimizer):
        return optimizer._planner_of(group).storing
    return optimizer._truestep.storage
