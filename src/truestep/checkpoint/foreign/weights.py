"""Other tools' weights and averages: transformers, peft, AveragedModel, timm and diffusers."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from truestep import names
from truestep.average import unpack
from truestep.checkpoint.foreign import adapters, pretrained
from truestep.checkpoint.foreign.exports import texts_of
from truestep.checkpoint.foreign.roles import MASTERS, is_weights
from truestep.checkpoint.naming import unprefixed
from truestep.checkpoint.plan import LoadPlan
from truestep.checkpoint.storage.nested import materialize
from truestep.checkpoint.storage.source import ADAPTER, Entry, Source
from truestep.checkpoint.storage.stored import InMemory, StoredTensor
from truestep.errors import TruestepError, warn


def as_weights(plan: LoadPlan, key: str, entry: Entry) -> dict[str, Any] | None:
    """The named tensors in an entry of any kind that has some."""
    state = entry.state
    if entry.kind == "average":
        return state["averages"][0]
    is_named = isinstance(state, dict) and all(type(name) is str for name in state)
    if entry.kind == "module" or (entry.is_imported and is_named):
        return state
    plan.mismatch(f"{key}: the checkpoint has {describe(entry)} here, not the weights of a model")
    return None


def as_average(
    plan: LoadPlan, key: str, entry: Entry, live: dict[str, Any]
) -> dict[str, Any] | None:
    """One average and its count of updates, from an entry that no truestep average has written."""
    if isinstance(entry.state, dict) and "shadow_params" in entry.state:
        return _from_diffusers(plan, key, entry.state, live)
    if (weights := as_weights(plan, key, entry)) is None:
        return None
    try:
        if packed := unpack(weights):
            return {"averages": list(map(stored_average, packed[0])), "values": packed[1]}
    except (AttributeError, KeyError, TypeError):
        plan.refuse(
            f"{key}: the metadata of its state dict is not as ts.EMA writes it",
            "To load just the weights, pass ts.load a plain dict of them.",
        )
        return None
    if entry.is_imported and pretrained.has_conversions(model := names.unwrap(live["model"])):
        weights = _from_pretrained(plan, key, entry, model, live["averages"][0])
    count = weights.get("n_averaged")
    if isinstance(count, StoredTensor) and count.numel() == 1:
        return {"averages": [stored_average(weights)], "values": {"updates": int(count.read())}}
    plan.report.notes.append(f"{key}: the checkpoint does not say how many updates it has had")
    buffers = names.named_tensors(live["model"], parameters=False).keys() & live["averages"][0]
    if not buffers or not buffers.isdisjoint(unprefixed(weights, buffers, plan.rename).values()):
        return {"averages": [weights], "values": {}}
    plan.report.notes.append(f"{key}: the checkpoint has no buffers, so the model's are taken")
    return {"averages": [weights], "values": {}, "optional": buffers}


def for_module(
    plan: LoadPlan, key: str, entry: Entry, module: nn.Module, target: Mapping[str, Any]
) -> tuple[dict[str, Any], Collection[str]] | None:
    """The saved tensors as this module calls them, and the names of `target` that they may lack."""
    if (saved := as_weights(plan, key, entry)) is None:
        return None
    module = names.unwrap(module)
    optional: Collection[str] = ()
    if hasattr(module, "peft_config"):
        for difference in adapters.other_scales(module, texts_of(entry)):
            plan.report.notes.append(f"{key}: {difference}")
            warn(f"The adapter of {key!r} is now scaled differently: {difference}.")
    if entry.type == ADAPTER or (entry.is_imported and _is_adapter(saved, module, target)):
        saved, optional = _from_adapter(plan, key, saved, module, target)
    elif entry.is_imported and pretrained.has_conversions(module):
        saved = _from_pretrained(plan, key, entry, module, target)
    if entry.is_imported and plan.models.get("model") == key:
        saved = _with_masters(plan, key, saved, target)
    return saved, optional


def masters_in(source: Source) -> dict[str, Any]:
    """The float32 weights that another tool has saved beside its 16-bit model, if any.

    Whoever takes some must `find` their entry, so that its files are verified.
    """
    entry = source.entry(MASTERS) if MASTERS in source.kinds() else None
    return entry.state if entry and entry.is_imported and entry.kind == "module" else {}


def _with_masters(
    plan: LoadPlan, key: str, saved: dict[str, Any], target: Mapping[str, Any]
) -> dict[str, Any]:
    wanted = {}
    for name, master in masters_in(plan.source).items():
        held, live = saved.get(name), target.get(plan.rename(name))
        dtype = getattr(master, "dtype", None)
        if (
            isinstance(held, StoredTensor)
            and isinstance(live, Tensor)
            and held.dtype != live.dtype == dtype
        ):
            wanted[name] = master
    if wanted and plan.source.find(MASTERS):
        plan.report.notes.append(f"{key}: {len(wanted)} tensors are taken from {MASTERS!r}")
    return saved | wanted


def _from_pretrained(
    plan: LoadPlan, key: str, entry: Entry, model: nn.Module, target: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved tensors, converted to the model's names if `save_pretrained` wrote them.

    The names usually show whether it did. If they do not, a config.json beside them decides.
    """
    saved: dict[str, Any] = entry.state
    is_own = "config.json" in (entry.files or ())

    def matches(tensors: Collection[str]) -> int:
        return len(target.keys() & unprefixed(tensors, target, plan.rename).values())

    if matches(saved) == len(saved) and (not is_own or pretrained.would_rename(model, saved)):
        return saved
    try:
        converted = pretrained.from_file(model, saved)
    except TruestepError as error:
        plan.mismatch(f"{key}: {error}")
        return saved
    if matches(converted) + is_own <= matches(saved):
        return saved
    if converted.keys() != saved.keys():
        plan.report.notes.append(f"{key}: its names are converted as from_pretrained converts them")
    return converted


def _is_adapter(saved: Collection[str], model: nn.Module, target: Mapping[str, Any]) -> bool:
    """Whether it is what `get_peft_model_state_dict` gives, which a script may keep anywhere."""
    if all(name in target for name in saved):
        return False
    short = (adapters.file_names(model) or {}).keys()
    return bool(short - target.keys()) and short <= {*saved, *(adapters.PREFIX + n for n in saved)}


def _from_adapter(
    plan: LoadPlan, key: str, saved: dict[str, Any], model: nn.Module, target: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    name_of = adapters.file_names(model) or adapters.guessed_file_names(target)
    theirs, ours = ({name.rpartition("/")[0] for name in each} for each in (saved, name_of))
    if len(theirs) == 1 and ours == {""}:  # One adapter goes to the only one, whatever its name.
        saved = {name.rpartition("/")[2]: value for name, value in saved.items()}
        theirs = ours
    plan.report.notes.append(f"{key}: the checkpoint holds an adapter, not the base model")
    if others := ours - theirs:
        listed = ", ".join(sorted(name or "default" for name in others))
        plan.report.notes.append(f"{key}: it does not hold the adapters {listed}")
    if (unused := theirs - ours) and theirs & ours:
        listed = ", ".join(sorted(name or "default" for name in unused))
        plan.report.notes.append(f"{key}: the model does not have the saved adapters {listed}")
        saved = {name: v for name, v in saved.items() if name.rpartition("/")[0] in ours}
    # Exports that did not ask peft have the guessed names, and some lack its prefix.
    known = adapters.guessed_file_names(target) | name_of
    known |= {short.removeprefix(adapters.PREFIX): name for short, name in known.items()}
    placed = {known.get(n) or adapters.own_name(n, model): value for n, value in saved.items()}
    needed = {name for short, name in name_of.items() if short.rpartition("/")[0] in theirs}
    return placed, target.keys() - needed


def describe(entry: Entry) -> str:
    if entry.is_imported:
        return "named tensors" if is_weights(entry.state) else f"a {type(entry.state).__name__}"
    return f"the state of a {entry.type.rpartition('.')[2]}"


def stored_average(average: Mapping[str, Any]) -> dict[str, Any]:
    """The averages as stored tensors. Those from a state dict's metadata need wrapping."""
    return {
        name: InMemory(value) if isinstance(value, Tensor) else value
        for name, value in average.items()
        if name != "n_averaged"
    }


def _from_diffusers(
    plan: LoadPlan, key: str, state: dict[str, Any], live: dict[str, Any]
) -> dict[str, Any] | None:
    """EMAModel keeps a bare list, in the order of `model.parameters()` or of the trainable ones."""
    shadows = state["shadow_params"]
    every = names.distinct(names.named_tensors(live["model"], buffers=False))
    trainable = [(group, p) for group, p in every if p.requires_grad]
    count = len(shadows) if isinstance(shadows, list) else 0
    if count not in (len(every), len(trainable)):
        plan.mismatch(
            f"{key}: the checkpoint has {count} tensors without names, but the model has "
            f"{len(every)} parameters, {len(trainable)} of them trainable, so the order is unknown"
        )
        return None
    listed = every if count == len(every) else trainable
    target = live["averages"][0]
    tensors = {
        group[0]: shadow
        for (group, p), shadow in zip(listed, shadows)
        if p.requires_grad or group[0] in target
    }
    optional = target.keys() - {name for group, _ in listed for name in group}
    plan.report.notes.append(f"{key}: it has no names, so it follows the order of the parameters")
    if optional:
        plan.report.notes.append(f"{key}: diffusers does not save {', '.join(sorted(optional))}")
    updates = materialize(state.get("optimization_step"))
    values = {} if updates is None else {"updates": int(updates)}
    return {"averages": [tensors], "values": values, "optional": optional}
