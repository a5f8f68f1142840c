import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from grpc_tools import protoc
from hypothesis import given
from hypothesis import strategies as st

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.tensors.dtypes import DTYPE_NAMES, TensorError, dtype_named
from fedkeel.tensors.key import model_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import MemoryRegion, StoredBundle
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.chunks import CHUNK_BYTES, Parcel, parse
from fedkeel.transport.framing import frame
from fedkeel.transport.messages import ProtocolError
from fedkeel.transport.unpacker import Unpacker
from tests.builders import ROOT, assert_identical, awkward_model, layout_of


def send(model):
    tensors = [TensorCodec().compress(model_key(i.name, 0), i, model[i.name]) for i in Layout.of(model)]
    return list(Parcel.of(tensors).chunks())


def receive(contents, like=None, allocate=lambda nbytes: MemoryRegion(np.empty(nbytes, np.uint8))):
    layout = like and layout_of(like)
    unpacker = Unpacker(TensorCodec(), lambda name: model_key(name, 0), layout, allocate, watch_values=True)
    for content in contents:
        unpacker.feed(parse(content))
    return {tensor.info.name: tensor.array() for tensor in unpacker.result().tensors()}


shapes = st.lists(st.integers(0, 5), max_size=3) | st.tuples(
    st.integers(CHUNK_BYTES // 8 - 2, CHUNK_BYTES + 2)
)


@given(st.lists(st.tuples(st.sampled_from(DTYPE_NAMES), shapes), min_size=1, max_size=4))
def test_any_model_arrives_as_it_left(tensors):
    random = np.random.default_rng(0)
    model = {
        str(i): random.integers(0, 99, shape).astype(dtype_named(dtype))
        for i, (dtype, shape) in enumerate(tensors)
    }
    assert_identical(receive(send(model)), model)


@given(st.lists(st.tuples(st.sampled_from(["float32", "bool", "int64"]), shapes), min_size=1, max_size=5))
def test_fusing_tensors_changes_nothing_on_the_wire(tensors):
    random = np.random.default_rng(0)
    model = {str(i): random.integers(0, 9, shape).astype(dtype) for i, (dtype, shape) in enumerate(tensors)}
    layout = Layout.of(model)
    buffer = layout.gather(model, np.full(layout.nbytes, 255, np.uint8))
    contents = list(
        Parcel.of_bundle(StoredBundle(layout_of(model), MemoryRegion(buffer)), model_key("", 0)).chunks()
    )
    assert contents == send(model)
    assert_identical(receive(contents, like=model), model)


def test_tensors_in_another_order_are_put_in_the_models():
    model = {str(i): np.full(2, i) for i in range(1500)}
    names = [*list(model)[:-2], "1499", "1498"]
    found = receive(send({name: model[name] for name in names}), like=model)
    assert_identical(found, model)
    assert list(found) == list(model)


@given(st.binary(max_size=300), st.binary(max_size=9), st.integers(0, 9))
def test_any_order_of_fields_is_read_as_protobuf_reads_it(data, later_data, count):
    for content in (
        frame([data], pb.Chunk(tensor_count=count, data=later_data).SerializeToString()),
        pb.Chunk(tensor_count=count, data=data).SerializeToString(),
    ):
        found, expected = parse(content), pb.Chunk.FromString(content)
        assert (found.fields.tensor_count, found.data.tobytes()) == (expected.tensor_count, expected.data)


def test_small_tensors_share_one_chunk():
    contents = send(awkward_model())
    assert len(contents) == 1
    assert_identical(receive(contents), awkward_model())


def test_many_long_names_stay_under_the_message_limit():
    model = {f"{i:01000d}": np.array(i) for i in range(5000)}
    contents = send(model)
    assert max(map(len, contents)) < 2 * CHUNK_BYTES
    assert_identical(receive(contents), model)


def test_chunks_framed_by_hand_are_what_protobuf_would_write():
    contents = send({"w": np.arange(CHUNK_BYTES // 4 + 2, dtype=np.float32)})
    assert [pb.Chunk.FromString(content).SerializeToString() for content in contents] == contents
    assert len(contents) == 3


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ({"w": np.zeros(3)}, r"'w' is float64\[3\], but the model's is float64\[2\]"),
        ({"w": np.zeros(2, np.float32)}, r"'w' is float32\[2\]"),
        ({"v": np.zeros(2)}, "'w' is missing"),
        ({"w": np.zeros(2), "v": np.zeros(2)}, "'v' is not in the model"),
    ],
)
def test_another_layout_is_refused_before_anything_is_allocated(sent, message):
    with pytest.raises(TensorError, match=message):
        receive(send(sent), like={"w": np.zeros(2)}, allocate=lambda _: pytest.fail("allocated"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c[:-1], "ended before the last tensor"),
        (lambda c: [*c, c[-1]], "data after the last tensor"),
        (lambda c: [c[0], b""], "neither headers nor data"),
        (lambda c: [c[0], c[0]], "more headers"),
        (lambda c: [c[0], pb.Chunk(data=b"123").SerializeToString()], "multiples of 8"),
        (lambda c: [b"\xff\xff"], "not a valid Chunk"),
        (lambda c: [c[0], c[1][:-8]], "not a valid Chunk"),
    ],
)
def test_a_broken_stream_is_refused(edit, message):
    with pytest.raises(ProtocolError, match=message):
        receive(edit(send({"w": np.zeros(CHUNK_BYTES // 4)})))


@pytest.mark.parametrize(
    ("like", "delta_bytes", "message"),
    [
        (None, [8], "there is no model to add them to"),
        ({"w": np.zeros(2)}, [8, 8], "the model has 1 tensors, not 2"),
        ({"w": np.zeros(2)}, [8], "'w' is a delta, and there is no model to add it to"),
    ],
)
def test_deltas_that_nothing_fits_are_refused(like, delta_bytes, message):
    with pytest.raises(TensorError, match=message):
        receive([pb.Chunk(tensor_count=1, delta_bytes=delta_bytes).SerializeToString()], like)


def test_the_generated_code_matches_the_proto(tmp_path):
    arguments = [f"-I{ROOT}/runtime", f"-o{tmp_path}/set", "fedkeel/transport/federation.proto"]
    assert protoc.main(["protoc", *arguments]) == 0
    (compiled,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in compiled.message_type:
        for nested in (message, *message.nested_type):
            for field in nested.field:
                field.ClearField("json_name")
    assert compiled == descriptor_pb2.FileDescriptorProto.FromString(pb.DESCRIPTOR.serialized_pb), (
        "run make generate"
    )
