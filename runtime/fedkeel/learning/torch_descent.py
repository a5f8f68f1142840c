"""Takes one step of a TorchLearner's training, in the way that each kind of optimizer needs."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, cast

import torch

from fedkeel.learning.torch_state import inner_optimizer, needs_closure, parameters_of

Scored = tuple[Mapping[str, Any], float]
"""A batch's scores and its weight."""

_MAX_OPERATIONS_AFTER_SCALING = 4
"""How many operations may lie between `scaler.scale` and the loss that a step returns."""


class Descent:
    """Runs backward on a batch's loss and steps the optimizers, unless `training_step` does so itself.

    `scaler` is the GradScaler to use. `own_scalers` are those with which `training_step` may scale its loss.
    Unless `may_train_by_itself`, the step is not watched for doing so.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        *,
        proximal_mu: float,
        scaler: Any,
        own_scalers: Sequence[Any],
        may_train_by_itself: bool,
    ) -> None:
        self.optimizers = optimizers
        self.scaler = scaler
        self.is_left_to_the_user: bool | None = None if may_train_by_itself else False
        """Whether `training_step` runs backward and steps by itself. None until the first batch has run."""
        # An optimizer that the user wrote may call a scaler itself, and that scaler is left to it.
        taken = [found for optimizer in optimizers for found in scalers_near(optimizer, [optimizer.step])]
        self.scalers = [found for found in (scaler, *own_scalers) if found and found not in taken]
        self._trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._mu = proximal_mu
        self._received: dict[torch.Tensor, torch.Tensor] = {}
        """Each trained parameter's value at the start of the round. Only FedProx needs them."""
        if proximal_mu:
            self._received = {parameter: parameter.detach().clone() for parameter in self._trained}
        self._needs_closure = any(map(needs_closure, optimizers))
        if self._needs_closure and (scaler or len(optimizers) > 1):
            raise TypeError(
                "an optimizer that takes a closure, as LBFGS does, goes with no other and no scaler"
            )

    def step(self, score: Callable[[], Scored]) -> Scored:
        """Train on one batch, which `score` runs through the module. Return its scores and its weight."""
        if self.is_left_to_the_user is None:
            scores, weight = self._score_first(score)
        else:
            scores, weight = score()
        loss = loss_in(scores)
        if self.is_left_to_the_user:
            return scores, weight
        if self._needs_closure:
            self._step_with_closure(loss, score)
        elif scaler := self._scaler_of(loss):
            scores = {**scores, "loss": loss.detach() / scaler.get_scale()}
            self._descend_scaled(loss, scaler)
        elif self.scaler:
            self._descend_scaled(self.scaler.scale(loss), self.scaler)
        else:
            self._backward(loss)
            self.follow_gradients()
        return scores, weight

    def follow_gradients(self) -> None:
        """Step the optimizers along the gradients that the parameters hold."""
        self._step_each(lambda optimizer: optimizer.step())

    def _score_first(self, score: Callable[[], Scored]) -> Scored:
        """Score the first batch, and use hooks to find out whether `training_step` trains by itself."""
        gradients_seen: list[None] = []
        steps_seen: list[None] = []
        with ExitStack() as stack:
            for optimizer in map(inner_optimizer, self.optimizers):
                if hasattr(optimizer, "_optimizer_step_post_hooks"):
                    stack.enter_context(optimizer.register_step_post_hook(lambda *_: steps_seen.append(None)))
            for parameter in self._trained:
                stack.enter_context(parameter.register_hook(lambda _: gradients_seen.append(None)))
            scored = score()
        if steps_seen:
            self.is_left_to_the_user = True
        elif gradients_seen:
            # A step may run backward on another loss, as a GAN's does, and still return one to train on.
            scores, _ = scored
            self.is_left_to_the_user = self._is_graph_gone(loss_in(scores))
        else:
            self.is_left_to_the_user = False
        if self.is_left_to_the_user and (self._mu or self.scaler):
            raise TypeError("training_step runs backward itself, so proximal_mu and scaler would do nothing")
        return scored

    def _is_graph_gone(self, loss: torch.Tensor) -> bool:
        """Return whether backward would fail on this loss, because it has run or the loss is detached."""
        try:
            torch.autograd.grad(loss, self._trained, retain_graph=True, allow_unused=True)
        except RuntimeError:
            return True
        return False

    def _scaler_of(self, loss: torch.Tensor) -> Any:
        """Return the scaler with which `training_step` has scaled this loss, or None.

        The gradients of such a loss are far too large until that scaler unscales them. The scaler is found by
        looking for its factor in the last few operations of the loss's graph.
        """
        by_factor = {scaler._scale.data_ptr(): scaler for scaler in self.scalers if scaler._scale is not None}
        if not by_factor:
            return None
        nodes = [loss.grad_fn]
        for _ in range(_MAX_OPERATIONS_AFTER_SCALING):
            for node in nodes:
                factor = getattr(node, "_saved_other", None)
                if isinstance(factor, torch.Tensor) and factor.data_ptr() in by_factor:
                    return by_factor[factor.data_ptr()]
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

    def _step_with_closure(self, first_loss: torch.Tensor, score: Callable[[], Scored]) -> None:
        """Step an optimizer that scores the batch several times, as LBFGS does, reusing `first_loss`."""
        unused = [first_loss]

        def closure() -> Any:
            loss = unused.pop() if unused else loss_in(score()[0])
            self._backward(loss)
            self._add_proximal_gradient(self.optimizers[0])
            distance = sum(
                (parameter.detach() - received).square().sum()
                for parameter, received in self._received.items()
            )
            return loss.detach() + self._mu / 2 * distance

        self.optimizers[0].step(closure)

    def _backward(self, loss: torch.Tensor) -> None:
        for optimizer in self.optimizers:
            _clear_gradients(optimizer)
        loss.backward()

    def _step_each(self, step: Callable[[torch.optim.Optimizer], object]) -> None:
        for optimizer in self.optimizers:
            inner = inner_optimizer(optimizer)
            if inner is optimizer or not self._mu:
                self._add_proximal_gradient(optimizer)
                step(optimizer)
                continue
            # Opacus overwrites the gradients before its inner optimizer steps, so the term is added after it.
            with inner.register_step_pre_hook(lambda stepping, *_: self._add_proximal_gradient(stepping)):
                step(optimizer)

    def _add_proximal_gradient(self, optimizer: torch.optim.Optimizer) -> None:
        """Add the gradient of FedProx's term, mu * (parameter - received), to the optimizer's parameters."""
        if not self._mu:
            return
        for parameter in parameters_of(optimizer):
            if parameter not in self._received:
                continue
            gradient = self._mu * (parameter.detach() - self._received[parameter])
            has_sparse_gradient = parameter.grad is not None and parameter.grad.is_sparse
            if has_sparse_gradient or isinstance(optimizer, torch.optim.SparseAdam):
                gradient = gradient.to_sparse(1)
            parameter.grad = gradient if parameter.grad is None else gradient + parameter.grad


def _clear_gradients(optimizer: torch.optim.Optimizer) -> None:
    """Call `zero_grad`, or do its work if it is torch's own, whose wrappers take far longer than the work."""
    if getattr(optimizer.zero_grad, "__func__", None) is not torch.optim.Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    for parameter in parameters_of(optimizer):
        parameter.grad = None


def scalers_near(holder: object, functions: Iterable[Any]) -> list[Any]:
    """Return the GradScalers among the attributes of `holder` and the variables that `functions` use."""
    found = list(getattr(holder, "__dict__", {}).values())
    for function in functions:
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function):
            continue
        found += [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            # The cell of a variable that has not been assigned is empty, and raises this.
            with suppress(ValueError):
                found.append(cell.cell_contents)
    return [value for value in found if _is_scaler_class(cast(Hashable, type(value)))]


@functools.lru_cache
def _is_scaler_class(kind: Any) -> bool:
    return any(base.__name__ == "GradScaler" for base in kind.__mro__)


def loss_in(scores: Mapping[str, Any]) -> torch.Tensor:
    loss = scores.get("loss")
    if not isinstance(loss, torch.Tensor):
        raise TypeError("training_step returned no loss; return a tensor, or a dict with one as 'loss'")
    return loss
