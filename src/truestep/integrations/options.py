"""The arguments of an EMA whose model a framework gives only later."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from truestep.average import EMA, Decay


class EMAOptions:
    def __init__(self, decay: Decay | Sequence[Decay], index: int, options: dict[str, Any]) -> None:
        self._decay, self._options = decay, options
        self.index = index
        # A mistake is reported where the callback is written, and not once training has started.
        EMA(nn.LayerNorm(1, device="cpu"), decay, **options).state_dict(index)

    def build(self, model: nn.Module) -> EMA:
        """An adapter is averaged without its base model, which would double the memory."""
        has_adapter = any("peft_config" in vars(module) for module in model.modules())
        options: dict[str, Any] = {"trainable_only": has_adapter} | self._options
        return EMA(model, self._decay, **options)
