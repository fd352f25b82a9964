"""The moving average of the weights, which is what gets evaluated and saved."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from yolox.utils import ModelEMA

UPSTREAM_DECAY = 0.9998


class FusedModelEMA(ModelEMA):
    """Upstream's EMA in a few kernels. With `get_step_count`, its decay scales with the run.

    Upstream's ramp takes thousands of steps, and so averages almost nothing in a short run.
    """

    def __init__(
        self, network: nn.Module, get_step_count: Callable[[], float] | None = None
    ) -> None:
        super().__init__(network, UPSTREAM_DECAY)
        self._ema_tensors, self._model_tensors = (
            _get_float_state(self.ema),
            _get_float_state(network),
        )
        if get_step_count is not None:
            self.decay = lambda step: min(
                1 - 1 / max(get_step_count() / 20, 1), UPSTREAM_DECAY, math.exp(-10 / step)
            )

    @torch.no_grad()
    def update(self, model: nn.Module) -> None:
        self.updates += 1
        decay = self.decay(self.updates)
        torch._foreach_mul_(self._ema_tensors, decay)
        torch._foreach_add_(self._ema_tensors, torch._foreach_mul(self._model_tensors, 1.0 - decay))


def _get_float_state(model: nn.Module) -> list[Tensor]:
    return [value for value in model.state_dict().values() if value.is_floating_point()]
