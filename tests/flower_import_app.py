"""A small Flower app, as the text of its files."""

import textwrap

PYPROJECT = """\
[project]
name = "drift"
version = "1.0.0"
dependencies = ["flwr[simulation]>=1.28", "flwr-datasets", "numpy>=2"]

[tool.flwr.app]
publisher = "nobody"

[tool.flwr.app.components]
serverapp = "drift.server:app"
clientapp = "drift.client:app"

[tool.flwr.app.config]
rounds = 3
pull.strength = 0.5
label = "1e3"

[tool.flwr.federations]
default = "local"
local.options.num-supernodes = 5
"""

CLIENT = '''\
"""Each node pulls the model towards a point of its own. It takes the arrays by position."""

import numpy as np
from flwr.app import ArrayRecord, Array, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

app = ClientApp()


@app.train()
def train(message, context):
    assert context.run_config["label"] == "1e3"
    node = context.node_config["partition-id"]
    config = message.content["config"]
    rate = context.run_config["pull.strength"] * config["rate"] / config["server-round"]
    random = np.random.default_rng(node)
    arrays = ArrayRecord()
    for name, array in message.content["arrays"].items():
        values = array.numpy()
        arrays[name] = Array(values + rate * (random.normal(node, size=values.shape) - values))
    metrics = MetricRecord({"rows": 10 + 7 * node})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
'''

SERVER = """\
import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import *

app = ServerApp()
ARRAYS = ArrayRecord({"z": Array(np.arange(6.0).reshape(2, 3)), "a": Array(np.ones(4))})


@app.main()
def main(grid, context):
"""

START = """\
strategy = FedAvg(weighted_by_key="rows")
strategy.start(grid, ARRAYS, context.run_config["rounds"], train_config=ConfigRecord({"rate": 0.9}))
"""


def write_app(folder, main=START, server=None, client=CLIENT, pyproject=PYPROJECT):
    """Write the app. `main` is the body of its ServerApp's function, unless `server` replaces that file."""
    (folder / "drift").mkdir(parents=True)
    (folder / "pyproject.toml").write_text(pyproject)
    (folder / "drift/client.py").write_text(client)
    (folder / "drift/server.py").write_text(server or SERVER + textwrap.indent(textwrap.dedent(main), "    "))
    return folder
