"""Choosing each member's back end, and which members share their launches."""

from collections.abc import Iterator, Sequence
from functools import cache

from truestep import backends
from truestep.backends import GENERATED, Unavailable
from truestep.engine.alike import Alike
from truestep.engine.fit import Fit
from truestep.engine.job import Job
from truestep.engine.launcher import Launcher
from truestep.engine.members import Members
from truestep.engine.temporaries import Temporaries
from truestep.errors import warn
from truestep.program import cut


def on_back_ends(
    jobs: Sequence[Job], groups: list[Alike], forced: str | None
) -> Iterator[tuple[Members, list[Launcher]]]:
    """Kernels serve members of several jobs at once, unless those need something of their own."""
    parts: dict[tuple[str, str, object], list[Alike]] = {}
    for group in groups:
        fit = group.fit
        backend, reason = _choose(jobs[group.job], fit, forced)
        if reason and not (jobs[group.job].backend or forced or fit.device.type == "meta"):
            _warn_once(reason)
        alone = backend not in GENERATED or group.combine is not None or fit.remote_slots
        job = group.job if alone else None
        shared = fit.program, fit.device, fit.host_slots, job, id(group.combine)
        parts.setdefault((backend, reason, shared), []).append(group)
    for (backend, reason, _), part in parts.items():
        try:
            yield _stages_for(jobs, part, backend, reason)
        except Unavailable as error:
            _warn_once(str(error))
            for job in dict.fromkeys(group.job for group in part):
                yield _stages_for(
                    jobs, [each for each in part if each.job == job], "foreach", str(error)
                )


def _stages_for(
    jobs: Sequence[Job], groups: list[Alike], backend: str, reason: str
) -> tuple[Members, list[Launcher]]:
    members = Members(jobs, groups, backend, reason)
    temporaries = Temporaries(members, jobs)
    return members, [Launcher(members, s, temporaries) for s in cut(members.fit.program).stages]


def _choose(job: Job, fit: Fit, forced: str | None) -> tuple[str, str]:
    if fit.needs_torch:
        return "loop", fit.needs_torch
    if forced in ("foreach", "loop"):
        return forced, f"TRUESTEP_BACKEND is {forced}"
    if job.backend:
        return job.backend, job.reason
    if fit.device.type not in backends.KERNELS:
        return "foreach", f"there are no kernels for {fit.device.type} devices"
    return forced or backends.KERNELS[fit.device.type], ""


@cache
def _warn_once(reason: str) -> None:
    warn(f"truestep runs an update in plain torch, which is slower: {reason}")
