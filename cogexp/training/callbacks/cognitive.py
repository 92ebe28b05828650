"""Watching the state of a model that has `get_cognitive_state()`."""

from torch import Tensor

from cogexp.core import console
from cogexp.core.errors import ConfigError
from cogexp.models.parts import cognitive_state
from cogexp.training.loop import Callback, Loop, Metrics


class CognitiveStateCallback(Callback):
    """Every `log_every` steps, logs three figures for each tensor of the model's state.

    `norm` is over its finite values, `change` is the norm of the difference since the last look
    (or since training began or resumed), and `non_finite` counts NaNs and infinities.
    """

    def __init__(self, log_every: int = 100) -> None:
        if log_every < 1:
            raise ConfigError(f"log_every={log_every} must be at least 1.")
        self.log_every = log_every
        self._last: dict[str, Tensor] = {}
        self._warned: set[str] = set()

    def on_train_begin(self, loop: Loop) -> None:
        state = cognitive_state(loop.learner.model)
        self._last = {name: _finite_part(tensor) for name, tensor in state.items()}

    def on_step_end(self, loop: Loop, metrics: Metrics) -> None:
        if loop.progress.step % self.log_every:
            return
        for name, tensor in cognitive_state(loop.learner.model).items():
            now, last = _finite_part(tensor), self._last.get(name)
            non_finite = int((~tensor.isfinite()).sum())
            metrics[f"cognitive/{name}/norm"] = now.norm().item()
            metrics[f"cognitive/{name}/non_finite"] = non_finite
            if last is not None and last.shape == now.shape:
                metrics[f"cognitive/{name}/change"] = (now - last).norm().item()
            if non_finite and name not in self._warned:
                self._warned.add(name)
                console.warn(
                    f"at step {loop.progress.step}, {non_finite} values of {name} are not finite."
                )
            self._last[name] = now


def _finite_part(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double().nan_to_num(0, 0, 0)  # MPS has no float64 to cast to
