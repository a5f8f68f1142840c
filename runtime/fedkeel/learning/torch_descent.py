"""One step of a TorchLearner's training, as each kind of optimizer needs it."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from fedkeel.learning.torch_state import inner_optimizer, needs_closure

Scored = tuple[Mapping[str, Any], float]
"""A batch's scores and its weight."""

_STEPS_AFTER_SCALING = 4
"""How many operations may lie between `scaler.scale` and the loss that a step returns."""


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
        # An optimizer of the user's own may be calling a scaler already.
        taken = [found for optimizer in optimizers for found in scalers_near(optimizer, [optimizer.step])]
        self.scalers = [found for found in (scaler, *own_scalers) if found and found not in taken]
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
        steps_seen: list[None] = []
        with ExitStack() as stack:
            for optimizer in map(inner_optimizer, self.optimizers):
                if hasattr(optimizer, "_optimizer_step_post_hooks"):
                    stack.enter_context(optimizer.register_step_post_hook(lambda *_: steps_seen.append(None)))
            for parameter in self._trained:
                stack.enter_context(parameter.register_hook(lambda _: gradients_seen.append(None)))
            scored = score()
        self.is_left_to_the_user = bool(
            steps_seen or (gradients_seen and self._is_spent(_loss_in(scored[0])))
        )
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
        """The scaler whose `scale` went into this loss. Left so, its gradients would be far too large."""
        in_use = {scaler._scale.data_ptr(): scaler for scaler in self.scalers if scaler._scale is not None}
        nodes = [loss.grad_fn] if in_use else []
        for _ in range(_STEPS_AFTER_SCALING):
            for node in nodes:
                factor = getattr(node, "_saved_other", None)
                if isinstance(factor, torch.Tensor) and factor.data_ptr() in in_use:
                    return in_use[factor.data_ptr()]
            nodes = [earlier for node in nodes if node for earlier, _ in node.next_functions]
        return None

    def _descend_scaled(self, scaled_loss: torch.Tensor, scaler: Any) -> None:
        if any(inner_optimizer(optimizer) is not optimizer for optimizer in self.optimizers):
            raise TypeError("Opacus would clip the scaled gradients; use no scaler, and torch.bfloat16")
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


def scalers_near(holder: object, functions: Iterable[Any]) -> list[Any]:
    """The GradScalers that an object holds, or that these functions name."""
    found = list(getattr(holder, "__dict__", {}).values())
    for function in functions:
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function):
            continue
        found += [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            # A variable may not have been assigned.
            with suppress(ValueError):
                found.append(cell.cell_contents)
    return [value for value in found if any(kind.__name__ == "GradScaler" for kind in type(value).__mro__)]


def _loss_in(scores: Mapping[str, Any]) -> torch.Tensor:
    if not isinstance(loss := scores.get("loss"), torch.Tensor):
        raise TypeError("training_step returned no loss; return a tensor, or a dict with one as 'loss'")
    return loss
