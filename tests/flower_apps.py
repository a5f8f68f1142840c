"""A Flower app of the Message API, as its users write them. Nothing here knows of fedkeel."""

from contextlib import suppress

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import message_size_mod


def first_model():
    """The order is neither that of the names nor that of the types' sizes, by which a file stores them."""
    return {
        "slopes": np.linspace(1, 2, 4, dtype=np.float32),
        "offset": np.array(0.5),
        "more slopes": np.zeros(4, np.float32),
    }


def rows_of(context):
    part = context.node_config["partition-id"]
    x = np.random.default_rng(part).standard_normal((20 + 15 * part, 8))
    return x, x @ np.arange(8) + part / context.node_config["num-partitions"]


def halving_mod(message, context, call_next):
    """Sends half of each update."""
    received = message.content["arrays"].to_numpy_ndarrays()
    reply = call_next(message, context)
    trained = reply.content["trained"]
    for name, before in zip(list(trained), received, strict=True):
        trained[name] = Array(np.asarray((trained[name].numpy() + before) / 2))
    return reply


def stamping_mod(message, context, call_next):
    reply = call_next(message, context)
    reply.content["scores"]["stamp"] = message.content["config"]["server-round"]
    return reply


app = ClientApp(mods=[message_size_mod, stamping_mod])


@app.lifespan()
def lifespan(context):
    context.state["scratch"] = ConfigRecord({"beta": context.run_config["optimizer.momentum"]})
    yield
    del context.state["scratch"]


@app.train(mods=[halving_mod])
def train(message, context):
    x, y = rows_of(context)
    config = message.content["config"]
    slopes, offset, more = message.content["arrays"].to_numpy_ndarrays()
    weights = np.concatenate([slopes, more])
    velocity = np.zeros(8)
    with suppress(KeyError):
        (velocity,) = context.state["velocity"].to_numpy_ndarrays()
    losses = []
    for _ in range(context.run_config["local-epochs"]):
        errors = x @ weights + offset - y
        losses.append(float(np.mean(errors**2)))
        step = config["lr"] / config["server-round"] / len(y)
        velocity = context.state["scratch"]["beta"] * velocity + step * x.T @ errors
        weights = weights - velocity
        offset = offset - step * errors.sum()
    context.state["velocity"] = ArrayRecord([velocity])
    slopes, more = np.split(weights.astype(np.float32), 2)
    trained = {"slopes": Array(slopes), "offset": Array(np.asarray(offset)), "more slopes": Array(more)}
    scores = MetricRecord({"num-examples": len(y), "losses": losses})
    return Message(RecordDict({"trained": ArrayRecord(trained), "scores": scores}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    x, y = rows_of(context)
    slopes, offset, more = message.content["arrays"].to_numpy_ndarrays()
    errors = x @ np.concatenate([slopes, more]) + offset - y
    loss = float(np.mean(np.abs(errors) ** message.content["config"]["power"]))
    scores = MetricRecord({"num-examples": len(y), "loss": loss})
    return Message(RecordDict({"scores": scores}), reply_to=message)
