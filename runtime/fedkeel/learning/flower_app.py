"""Runs a Flower ClientApp as a Learner.

Each task becomes the message that Flower's FedAvg would send. The app itself then runs its lifespan, its mods
and its function.

Nothing is seeded here. LocalDpMod draws its noise from numpy's global generator, and the coordinator knows
every seed that a task has.
"""

import hashlib
import sys
import time
import traceback
import uuid
from collections.abc import Mapping
from dataclasses import replace

from flwr.app import DEFAULT_TTL, Context, Message, MessageType, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import Code, GetParametersIns, parameters_to_ndarrays
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode, MessageTypeLegacy
from flwr.compat.common import recorddict_compat as compat
from flwr.supercore.task_identity import TaskIdentity

from fedkeel import notices
from fedkeel.api import Learner, Result, Site, Task, _NoEvaluation
from fedkeel.debugging import post_mortem
from fedkeel.learning import flower_mods
from fedkeel.learning.flower_arrays import numbered
from fedkeel.learning.flower_node import Node
from fedkeel.learning.flower_records import (
    ClientFnRecords,
    ErrorReply,
    MessageApiRecords,
    ModRefusal,
    Records,
)
from fedkeel.learning.flower_settings import read_settings
from fedkeel.tensors.dtypes import Array, Model, TensorError
from fedkeel.usercode import BadEntrypoint, users_traceback

_TRAIN = "train.default"
_EVALUATE = "evaluate.default"
"""The keys under which an app registers the functions of `@app.train()` and `@app.evaluate()`."""


class AppLearner(Learner):
    """A Learner that sends a ClientApp one message for each task."""

    def __init__(self, app: ClientApp, site: Site) -> None:
        settings = read_settings(site.config)
        self._app = app
        self._node = Node(site, _node_id(site.name), settings.run_config)
        self._has_client_fn = app._call is not None
        self._records: Records
        if app._call:
            self._records = ClientFnRecords(settings)
            self._functions = {_TRAIN: app._call, _EVALUATE: app._call}
        else:
            self._records = MessageApiRecords(settings)
            self._functions = app._registered_funcs
        _check_functions(set(self._functions))
        for name in self._functions.keys() & {_TRAIN, _EVALUATE}:
            flower_mods.require_runnable(self._functions[name])

    def initial_model(self) -> Mapping[str, Array]:
        if self._has_client_fn:
            request = compat.getparametersins_to_recorddict(GetParametersIns({}))
            reply = self._send(request, MessageTypeLegacy.GET_PARAMETERS, 0, self._node.context({}))
            answer = compat.recorddict_to_getparametersres(reply, keep_input=False)
            if answer.status.code is Code.OK:
                return numbered(parameters_to_ndarrays(answer.parameters))
        raise BadEntrypoint(
            "the ClientApp has no model of its own, so it needs spec.initialModel, which "
            "`fedkeel init DIR --from-flower APP` writes. For the same reason it cannot have "
            "spec.learner.localTensors; keep such tensors in context.state"
        )

    def train(self, model: Model, task: Task) -> Result:
        if _TRAIN not in self._functions:
            raise BadEntrypoint(
                "the ClientApp has no @app.train() function; add one, or give this site tasks: [Evaluate]"
            )
        context = self._node.context(task.state)
        reply = self._send(self._records.to_train(model, task), MessageType.TRAIN, task.round, context)
        result = self._records.read_training(reply, model)
        return replace(result, state=self._node.state_to_keep(context, task.state))

    def evaluate(self, model: Model, task: Task) -> Result:
        if self._never_evaluates():
            raise _NoEvaluation
        context = self._node.context(task.state)
        request = self._records.to_evaluate(model, task)
        # Flower trains on when every evaluation fails, and a run here does not. So the failures that working
        # apps have count as having no score.
        try:
            with self._node.dropping_changes(context):
                reply = self._send(request, MessageType.EVALUATE, task.round, context)
        except ModRefusal:
            mods = flower_mods.names_around(self._functions[_EVALUATE])
            notices.give(
                f"The site has no scores, because one of the mods around evaluate ({mods}) refuses to pass "
                "them. Give a mod that needs trained arrays to @app.train(mods=...) instead of the whole app"
            )
            raise _NoEvaluation("a mod refused to pass the scores") from None
        except Exception as error:
            if not task.state and _is_from_lookup_in(context.state, error):
                notices.give(
                    "The site has no scores until it has trained, because evaluate needs context.state"
                )
            elif task.round == 0:
                notices.give(
                    "The site has no score for model 0, which Flower does not ask for, because evaluate "
                    f"failed with {type(error).__name__}. The site's log has the traceback"
                )
                print(users_traceback(error), file=sys.stderr)
                post_mortem(error)
            else:
                raise
            raise _NoEvaluation(f"evaluate failed with {type(error).__name__}") from None
        return self._records.read_evaluation(reply)

    def _never_evaluates(self) -> bool:
        return _EVALUATE not in self._functions

    def _send(self, content: RecordDict, kind: str, round: int, context: Context) -> RecordDict:
        """Call the app with one message, and return the content of its reply."""
        # A SuperNode sets these. Without them, a mod cannot make a new message to pass on.
        TaskIdentity.run_id = context.run_id
        TaskIdentity.node_id = context.node_id
        TaskIdentity.task_id = round
        metadata = Metadata(
            run_id=context.run_id,
            message_id=uuid.uuid4().hex,
            src_node_id=SUPERLINK_NODE_ID,
            dst_node_id=context.node_id,
            reply_to_message_id="",
            group_id=str(round),
            created_at=time.time(),
            ttl=DEFAULT_TTL,
            message_type=kind,
        )
        reply: object = self._app(Message(content=content, metadata=metadata), context)  # type: ignore[call-overload]
        if not isinstance(reply, Message):
            raise TensorError(
                f"the ClientApp answered a {kind} message with a {type(reply).__name__}; "
                "return Message(content, reply_to=message) from the function and from every mod"
            )
        if reply.has_error() and reply.error.code == ErrorCode.MOD_FAILED_PRECONDITION:
            raise ModRefusal(reply.error.reason)
        if reply.has_error():
            raise ErrorReply(f"{reply.error.reason} (code {reply.error.code})")
        return reply.content


def _check_functions(registered: set[str]) -> None:
    """Refuse an app that can neither train nor evaluate, and name the functions that are never called."""
    unused = ", ".join(map(_decorator, sorted(registered - {_TRAIN, _EVALUATE})))
    if not registered & {_TRAIN, _EVALUATE}:
        raise BadEntrypoint(
            f"fedkeel calls @app.train() and @app.evaluate(), and the ClientApp has {unused or 'neither'}. "
            "To ask the sites something else, use spec.workflow.type Statistics or Custom"
        )
    if unused:
        notices.give(f"fedkeel calls only @app.train() and @app.evaluate(), and never the app's {unused}")


def _is_from_lookup_in(state: RecordDict, error: Exception) -> bool:
    """Return whether this is a KeyError from `state`, or from a view of it such as `state.array_records`."""
    if not isinstance(error, KeyError):
        return False
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(owner is state or getattr(owner, "recorddict", None) is state for owner in owners)


def _decorator(key: str) -> str:
    category, _, action = key.partition(".")
    if action == "default":
        return f"@app.{category}()"
    return f'@app.{category}("{action}")'


def _node_id(site_name: str) -> int:
    """Return a number that is this site's alone, and the same after a restart. It fits a signed int64."""
    return int.from_bytes(hashlib.sha256(site_name.encode()).digest()[:7], "big")
