"""What a ClientApp is sent, and what becomes of its replies."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod
from flwr.common import Code, FitRes, Status
from flwr.supercore.task_identity import TaskIdentity

from fedkeel import Site, Task, limits
from fedkeel.api import _NoEvaluation
from fedkeel.learning.flower import adapt
from fedkeel.learning.flower_records import ErrorReply
from fedkeel.tensors.dtypes import TensorError
from fedkeel.usercode import BadEntrypoint

MODEL = {"w": np.ones(2), "b": np.zeros(1)}


def arrays(model=MODEL):
    return ArrayRecord({name: Array(tensor) for name, tensor in model.items()})


def metrics(**more):
    return MetricRecord({"num-examples": 3, **more})


class Recorder:
    """An app that replies with the given records, and keeps the last message and Context."""

    def __init__(self, **records):
        self.records = records or {"arrays": arrays(), "metrics": metrics()}
        self.app = ClientApp()
        self.app.train()(self.reply)
        self.app.evaluate()(self.reply)

    def reply(self, message, context):
        self.message = message
        self.context = context
        return Message(RecordDict(self.records), reply_to=message)

    def learner(self, name="a", **site):
        return adapt(self.app, Site(name=name, **site))


def learner_of(train=None, evaluate=None, mods=None):
    app = ClientApp(mods=mods)
    if train:
        app.train()(train)
    if evaluate:
        app.evaluate()(evaluate)
    return adapt(app, Site(name="a"))


def test_the_run_config_is_flat_and_lacks_what_the_strategy_sends():
    recorder = Recorder()
    config = {"model": {"lora": {"rank": 8}}, "flower": {"trainConfig": {"lr": 0.1}}}
    recorder.learner(config=config, index=1, count=4).train(MODEL, Task(round=7, learning_rate=0.5))
    assert recorder.context.run_config == {"model.lora.rank": 8}
    assert recorder.context.node_config == {"partition-id": 1, "num-partitions": 4, "model.lora.rank": 8}
    assert dict(recorder.message.content["config"]) == {"lr": 0.1, "server-round": 7, "learning_rate": 0.5}


def test_a_list_of_floats_that_the_manifest_made_partly_whole_is_of_floats_again():
    recorder = Recorder()
    sent = {"weights": [1, 0.5], "layers": [1, 2]}
    recorder.learner(config={"flower": {"trainConfig": sent}}).train(MODEL, Task())
    assert repr(recorder.message.content["config"]["weights"]) == "[1.0, 0.5]"
    assert repr(recorder.message.content["config"]["layers"]) == "[1, 2]"


def test_the_keys_of_the_records_and_of_the_weight_can_be_chosen():
    recorder = Recorder(arrays=arrays(), metrics=metrics(rows=9))
    keys = {"arraysKey": "model", "configKey": "orders", "weightKey": "rows"}
    result = recorder.learner(config={"flower": keys}).train(MODEL, Task())
    assert list(recorder.message.content.array_records) == ["model"]
    assert list(recorder.message.content.config_records) == ["orders"]
    assert result.weight == 9
    assert result.metrics == {"num-examples": 3}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("rose", "flower is 'rose'"),
        ({"train_config": {}}, "unknown key 'train_config'; its keys are trainConfig"),
        ({"trainConfig": [1]}, "trainConfig is .* make it a mapping"),
        ({"evaluateConfig": {"a": {"b": 1}}}, "evaluateConfig.a is .* cannot hold"),
        ({"trainConfig": {"a": None}}, "trainConfig.a is None"),
        ({"weightKey": 1}, "weightKey is 1"),
        ({"arraysKey": "config"}, "same arraysKey and configKey"),
    ],
)
def test_bad_settings_are_refused(settings, expected):
    with pytest.raises(BadEntrypoint, match=expected):
        Recorder().learner(config={"flower": settings})


def test_a_list_of_floats_survives_the_manifest_which_reads_whole_ones_as_integers():
    recorder = Recorder()
    sent = {"weights": [0.5, 1, 2], "folds": [1, 2]}
    recorder.learner(config={"flower": {"trainConfig": sent}}).train(MODEL, Task())
    assert repr(recorder.message.content["config"]["weights"]) == "[0.5, 1.0, 2.0]"
    assert repr(recorder.message.content["config"]["folds"]) == "[1, 2]"


def test_a_mod_may_pass_on_a_message_of_its_own(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, None)

    def rewriting_mod(message, context, call_next):
        content = RecordDict({"weights": message.content["arrays"]})
        answer = call_next(Message(content, context.node_id, message.metadata.message_type), context)
        return Message(answer.content, reply_to=message)

    recorder = Recorder()
    learner_of(recorder.reply, mods=[rewriting_mod]).train(MODEL, Task())
    assert list(recorder.message.content) == ["weights"]
    assert recorder.message.metadata.src_node_id == recorder.context.node_id


def test_sites_of_different_entries_are_different_nodes():
    recorder = Recorder()
    nodes = []
    for name in "aba":
        recorder.learner(name).train(MODEL, Task())
        nodes.append(recorder.message.metadata.dst_node_id)
    assert nodes[0] == nodes[2] == recorder.context.node_id != nodes[1]


def test_tensors_that_are_named_by_position_arrive_in_that_order():
    recorder = Recorder()
    model = {name: np.array(int(name)) for name in sorted(map(str, range(12)))}
    recorder.learner().evaluate(model, Task())
    assert recorder.message.content["arrays"].to_numpy_ndarrays() == list(range(12))


@pytest.mark.parametrize(("sent", "returned"), [("wb", "01"), ("01", "wb"), (["00000", "00001"], "01")])
def test_a_record_made_from_a_list_is_matched_by_order(sent, returned):
    trained = dict(zip(returned, np.array([[1], [2]]), strict=True))
    learner = Recorder(arrays=arrays(trained), metrics=metrics()).learner()
    result = learner.train(dict.fromkeys(sent, np.zeros(1)), Task())
    assert result.model == {sent[0]: 1, sent[1]: 2}


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ({"metrics": metrics()}, "has 0 ArrayRecords"),
        ({"a": arrays(), "b": arrays(), "metrics": metrics()}, "has 2 ArrayRecords"),
        ({"a": arrays()}, "has 0 MetricRecords"),
        ({"a": arrays(), "metrics": MetricRecord({"n": 1})}, "no 'num-examples'.* spec.learner.*weightKey"),
        ({"a": ArrayRecord([np.zeros(1)]), "metrics": metrics()}, "a list of 2 arrays"),
    ],
)
def test_a_reply_that_cannot_be_averaged_is_refused(records, expected):
    with pytest.raises(TensorError, match=expected):
        Recorder(**records).learner().train(MODEL, Task())


def test_a_function_that_returns_no_message_is_told_so():
    with pytest.raises(TensorError, match="answered a train message with a NoneType"):
        learner_of(lambda message, context: None).train(MODEL, Task())


@pytest.mark.parametrize("method", ["train", "evaluate"])
def test_an_error_reply_fails_the_task_with_its_reason(method):
    def fail(message, context):
        return Message(Error(2, "no data today"), reply_to=message)

    with pytest.raises(ErrorReply, match="no data today"):
        getattr(learner_of(fail, fail), method)(MODEL, Task())


def test_a_list_is_spread_only_if_a_report_has_room_for_it():
    long = [0.5] * limits.MAX_METRICS
    result = Recorder(metrics=metrics(long=long, short=[1, 2])).learner().evaluate(MODEL, Task())
    assert result.metrics == {"long": long, "short.0": 1, "short.1": 2}


def test_a_config_record_in_a_reply_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="ConfigRecord in the reply of @app.evaluate stays on the site"):
        Recorder(metrics=metrics(), extra=ConfigRecord({"a": 1})).learner().evaluate(MODEL, Task())


def test_an_app_may_lack_either_function():
    reply = Recorder().reply
    assert learner_of(train=reply)._never_evaluates()
    assert not learner_of(evaluate=reply)._never_evaluates()
    with pytest.raises(BadEntrypoint, match=r"tasks: \[Evaluate\]"):
        learner_of(evaluate=reply).train(MODEL, Task())


def test_functions_that_are_never_called_are_named():
    recorder = Recorder()
    other = ClientApp()
    for app in (recorder.app, other):
        app.query()(recorder.reply)
        app.train("distil")(recorder.reply)
    names = r'@app.query\(\), @app.train\("distil"\)'
    with pytest.warns(UserWarning, match=names):
        recorder.learner()
    with pytest.raises(BadEntrypoint, match=f"{names}.* Statistics or Custom"):
        adapt(other, Site(name="a"))


def test_state_that_training_clears_stays_cleared():
    def toggle(message, context):
        if context.state.pop("head", None) is None:
            context.state["head"] = arrays()
        return Recorder(arrays=arrays(), metrics=metrics(kept=len(context.state))).reply(message, context)

    learner = learner_of(toggle)
    state = {}
    for kept in (1, 0, 1):
        result = learner.train(MODEL, Task(state=state))
        assert result.metrics["kept"] == kept
        state = result.state


def test_state_that_evaluate_writes_is_not_dropped_in_silence():
    def evaluate(message, context):
        context.state["seen"] = metrics()
        return Recorder().reply(message, context)

    with pytest.warns(UserWarning, match="context.state is dropped"):
        learner_of(evaluate=evaluate).evaluate(MODEL, Task())


@pytest.mark.parametrize("records_of", [lambda state: state, lambda state: state.array_records])
def test_an_app_that_scores_with_its_state_has_no_score_before_it_trains(records_of):
    def train(message, context):
        context.state["misspelt"] = arrays()
        return Recorder().reply(message, context)

    learner = learner_of(train, lambda message, context: records_of(context.state)["head"])
    with pytest.warns(UserWarning, match="no scores until it has trained"), pytest.raises(_NoEvaluation):
        learner.evaluate(MODEL, Task(round=2))
    with pytest.raises(KeyError, match="head"):
        learner.evaluate(MODEL, Task(state=learner.train(MODEL, Task()).state))


def test_any_other_missing_key_fails_the_evaluation():
    with pytest.raises(KeyError, match="typo"):
        learner_of(evaluate=lambda message, context: message.content["typo"]).evaluate(MODEL, Task(round=1))


def test_local_dp_on_the_whole_app_costs_only_the_scores_as_in_flower():
    mods = [LocalDpMod(1, 1, 1, 1e-5)]
    learner = learner_of(evaluate=Recorder(metrics=metrics()).reply, mods=mods)
    with pytest.warns(UserWarning, match=r"no scores.*\(LocalDpMod\)"), pytest.raises(_NoEvaluation):
        learner.evaluate(MODEL, Task())


def learner_of_client(client, **config):
    def client_fn(context: Context):
        return client.to_client()

    return adapt(ClientApp(client_fn), Site(name="a", config=config))


def test_a_client_in_an_app_gets_the_scalars_of_the_run_config_and_the_strategys_config():
    class Telling(NumPyClient):
        def fit(self, parameters, config):
            return parameters, 1, dict(config)

    learner = learner_of_client(Telling(), epochs=2, layers=[1, 2], flower={"trainConfig": {"lr": 0.1}})
    result = learner.train({"00000": np.zeros(1)}, Task(round=3))
    assert result.metrics == {"epochs": 2, "lr": 0.1, "server_round": 3}


def test_each_method_that_a_client_in_an_app_lacks_has_its_own_outcome():
    learner = learner_of_client(NumPyClient())
    with pytest.raises(BadEntrypoint, match="--from-flower"):
        learner.initial_model()
    with pytest.raises(BadEntrypoint, match="has no fit"):
        learner.train({"0": np.zeros(1)}, Task())
    with pytest.raises(_NoEvaluation):
        learner.evaluate({"0": np.zeros(1)}, Task())


def test_a_clients_failed_status_fails_the_task():
    class Failing(Client):
        def fit(self, ins):
            return FitRes(Status(Code.GET_PARAMETERS_NOT_IMPLEMENTED, "not now"), ins.parameters, 1, {})

    with pytest.raises(ErrorReply, match="not now"):
        learner_of_client(Failing()).train({"0": np.zeros(1)}, Task())
