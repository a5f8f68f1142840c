"""One step of a TorchLearner's training, as each kind of optimizer needs it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from fedkeel.learning.torch_state import inner_optimizer, needs_closure

Scored = tuple[Mapping[str, Any], float]
"""A batch's scores and its weight."""


class Descent:
    """Runs backward on a batch's loss and steps the optimizers, unless `training_step` does so itself.

    `scaler` is the GradScaler to use. `own_scalers` are those with which `training_step` may scale its loss.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        *,
        proximal_mu: float,
        scaler: Any,
        own_scalers: Sequence[Any],
    ) -> None:
        self.optimizers = optimizers
        self.scaler = scaler
        self.is_left_to_the_user: bool | None = None
        """The first batch shows this."""
        self._own_scalers = own_scalers
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._mu = proximal_mu
        self._anchors = {p: p.detach().clone() for p in self._trained if proximal_mu}
        self._needs_closure = any(map(needs_closure, optimizers))
        if self._needs_closure and (scaler or len(optimizers) > 1):
            raise TypeError(
                "an optimizer that takes a closure, as LBFGS does, goes with no other and no scaler"
            )

    def step(self, score: Callable[[], Scored]) -> Scored:
        scores, weight = self._score_first(score) if self.is_left_to_the_user is None else score()
        loss = _loss_in(scores)
        if self.is_left_to_the_user:
            return scores, weight
        if self._needs_closure:
            self._search(loss, score)
        elif scaler := self._scaler_of(loss):
            scores = {**scores, "loss": loss.detach() / scaler.get_scale()}
            self._descend_scaled(loss, scaler)
        elif self.scaler:
            self._descend_scaled(self.scaler.scale(loss), self.scaler)
        else:
            self._backward(loss)
            self._step_each(lambda optimizer: optimizer.step())
        return scores, weight

    def _score_first(self, score: Callable[[], Scored]) -> Scored:
        gradients_seen: list[None] = []
        with ExitStack() as stack:
            for parameter in self._trained:
                stack.enter_context(parameter.register_hook(lambda _: gradients_seen.append(None)))
            scored = score()
        self.is_left_to_the_user = bool(gradients_seen) and self._is_spent(_loss_in(scored[0]))
        if self.is_left_to_the_user and (self._mu or self.scaler):
            raise TypeError("training_step runs backward itself, so proximal_mu and scaler would do nothing")
        return scored

    def _is_spent(self, loss: torch.Tensor) -> bool:
        """A step may run backward on something else, as a GAN's does, and still return a loss to descend."""
        try:
            torch.autograd.grad(loss, self._trained, retain_graph=True, allow_unused=True)
        except RuntimeError:
            return True
        return False

    def _scaler_of(self, loss: torch.Tensor) -> Any:
        """The scaler whose `scale` gave this loss. Its gradients would be thousands of times too large."""
        scalers = [
            scaler for scaler in (self.scaler, *self._own_scalers) if scaler and scaler._scale is not None
        ]
        # An optimizer of the user's own may be calling the scaler already.
        if not scalers or not all(type(o).step.__module__.startswith("torch.") for o in self.optimizers):
            return None
        factor = getattr(loss.grad_fn, "_saved_other", None)
        if not isinstance(factor, torch.Tensor):
            return None
        return next((scaler for scaler in scalers if scaler._scale.data_ptr() == factor.data_ptr()), None)

    def _descend_scaled(self, scaled_loss: torch.Tensor, scaler: Any) -> None:
        self._backward(scaled_loss)
        for optimizer in self.optimizers:
            scaler.unscale_(optimizer)
        self._step_each(scaler.step)
        scaler.update()

    def _search(self, first_loss: torch.Tensor, score: Callable[[], Scored]) -> None:
        unused = [first_loss]

        def closure() -> Any:
            loss = unused.pop() if unused else _loss_in(score()[0])
            self._backward(loss)
            self._pull(self.optimizers[0])
            distance = sum((p.detach() - anchor).square().sum() for p, anchor in self._anchors.items())
            return loss.detach() + self._mu / 2 * distance

        self.optimizers[0].step(closure)

    def _backward(self, loss: torch.Tensor) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        loss.backward()

    def _step_each(self, step: Callable[[torch.optim.Optimizer], object]) -> None:
        for optimizer in self.optimizers:
            inner = inner_optimizer(optimizer)
            if inner is optimizer or not self._mu:
                self._pull(optimizer)
                step(optimizer)
                continue
            # Opacus writes the gradients anew before its inner optimizer steps.
            with inner.register_step_pre_hook(lambda stepping, *_: self._pull(stepping)):
                step(optimizer)

    def _pull(self, optimizer: torch.optim.Optimizer) -> None:
        """Add the gradient of FedProx's term."""
        if not self._mu:
            return
        for parameter in (
            p for group in optimizer.param_groups for p in group["params"] if p in self._anchors
        ):
            pull = self._mu * (parameter.detach() - self._anchors[parameter])
            if isinstance(optimizer, torch.optim.SparseAdam) or (
                parameter.grad is not None and parameter.grad.is_sparse
            ):
                pull = pull.to_sparse(1)
            parameter.grad = pull if parameter.grad is None else pull + parameter.grad


def scalers_near(learner: object, functions: Iterable[Any]) -> list[Any]:
    """The GradScalers that the learner holds, or that these functions name."""
    found = list(vars(learner).values())
    for function in functions:
        if inspect.isfunction(function) or inspect.ismethod(function):
            named = inspect.getclosurevars(function)
            found += [*named.nonlocals.values(), *named.globals.values()]
    return [value for value in found if any(kind.__name__ == "GradScaler" for kind in type(value).__mro__)]


def _loss_in(scores: Mapping[str, Any]) -> torch.Tensor:
    if not isinstance(loss := scores.get("loss"), torch.Tensor):
        raise TypeError("training_step returned no loss; return a tensor, or a dict with one as 'loss'")
    return loss
