"""The keys under which training scripts and frameworks commonly keep each thing."""

import re

_STEMS = {
    "model": ["model", "net", "network", "module", "weights", "params", "raw_model", ""],
    "optimizer": ["optimizer", "optimiser", "optim", "opt", "last_optimizer"],
    "scheduler": ["scheduler", "lr_scheduler", "sched", "lr_sched"],
    "scaler": ["scaler", "grad_scaler", "amp_scaler", "loss_scaler", "MixedPrecision"],
    "ema": [
        "ema",
        "model_ema",
        "ema_model",
        "params_ema",
        "swa",
        "swa_model",
        "average",
        "averaged_model",
    ],
}
_ROLES = {stem.replace("_", "").lower(): role for role, stems in _STEMS.items() for stem in stems}


def role_of_key(key: str) -> str | None:
    """What a key such as "optimizer_state_dict" or "optimizer_states/0" suggests that it holds."""
    head, slash, index = key.partition("/")
    if not head or (slash and not index.isdigit()):
        return None
    stem = re.sub(r"states?|dicts?|_sd$|(?<=model)_(weights|params)$|[_ -]", "", head.lower())
    return _ROLES.get(stem) or (_ROLES.get(stem.removesuffix("s")) if len(stem) > 1 else None)
