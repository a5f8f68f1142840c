"""Codecs, and a tensor's way through one."""

import numpy as np

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.spec.compression import Codec
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout

LOSSY = {
    "Float16": {},
    "KC": {},
    "STC": {"keep": 0.3},
    "SKC": {"keep": 0.3, "clusters": 4},
    "SCR": {"threshold": 0.7},
    "EDEN": {"bits": 3},
}
KEY = trained_key("w", 1)


def settings(name):
    return {"codec": name, **LOSSY.get(name, {})}


def codec(name, **parameters):
    return TensorCodec(Codec(**settings(name) | parameters))


def info(tensor):
    return next(iter(Layout.of({"w": tensor})))


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def through(codec, tensor, key=KEY):
    encoded = codec.compress(key, info(tensor), tensor)
    return codec.decompress(encoded.envelope)[1](encoded.payload).reshape(tensor.shape)
