"""Trains a small network on the digits with plain JAX."""

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import fedkeel


def layer(key, inputs, outputs):
    return {"kernel": jax.random.normal(key, (inputs, outputs)) / inputs**0.5, "bias": jnp.zeros(outputs)}


def logits(params, x):
    hidden = jax.nn.relu(x @ params["hidden"]["kernel"] + params["hidden"]["bias"])
    return hidden @ params["output"]["kernel"] + params["output"]["bias"]


def loss(params, x, y):
    return -jax.nn.log_softmax(logits(params, x))[jnp.arange(len(y)), y].mean()


@jax.jit
def step(params, x, y):
    return jax.tree.map(lambda p, gradient: p - 0.5 * gradient, params, jax.grad(loss)(params, x, y))


first, second = jax.random.split(jax.random.key(0))
site = fedkeel.connect(initial_model={"hidden": layer(first, 64, 32), "output": layer(second, 32, 10)})
images, labels = load_digits(return_X_y=True)
x = jnp.asarray(images[site.index :: site.count] / 16)
y = jnp.asarray(labels[site.index :: site.count])

for task in site.tasks():
    params = task.model
    if task.kind == "train":
        for batch in 100 + jax.random.choice(jax.random.key(task.seed), len(y) - 100, (20, 64)):
            params = step(params, x[batch], y[batch])
        site.finish(fedkeel.Result(model=params, weight=len(y) - 100))
    else:
        accuracy = (logits(params, x[:100]).argmax(1) == y[:100]).mean()
        site.finish(fedkeel.Result(weight=100, metrics={"accuracy": accuracy}))
