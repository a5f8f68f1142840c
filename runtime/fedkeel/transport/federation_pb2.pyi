from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JoinRequest(_message.Message):
    __slots__ = ("protocol_version", "features")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    features: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, protocol_version: _Optional[int] = ..., features: _Optional[_Iterable[str]] = ...) -> None: ...

class Directive(_message.Message):
    __slots__ = ("welcome", "assignment", "stop", "model")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    assignment: Assignment
    stop: Stop
    model: bytes
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., assignment: _Optional[_Union[Assignment, _Mapping]] = ..., stop: _Optional[_Union[Stop, _Mapping]] = ..., model: _Optional[bytes] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("index", "count", "seed", "config_json", "settings_json", "max_unasked_bytes", "paces_transfers")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_JSON_FIELD_NUMBER: _ClassVar[int]
    MAX_UNASKED_BYTES_FIELD_NUMBER: _ClassVar[int]
    PACES_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    index: int
    count: int
    seed: int
    config_json: str
    settings_json: str
    max_unasked_bytes: int
    paces_transfers: bool
    def __init__(self, index: _Optional[int] = ..., count: _Optional[int] = ..., seed: _Optional[int] = ..., config_json: _Optional[str] = ..., settings_json: _Optional[str] = ..., max_unasked_bytes: _Optional[int] = ..., paces_transfers: bool = ...) -> None: ...

class Assignment(_message.Message):
    __slots__ = ("orders", "aggregator_id", "statistics_json", "cohort_json")
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    AGGREGATOR_ID_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_JSON_FIELD_NUMBER: _ClassVar[int]
    COHORT_JSON_FIELD_NUMBER: _ClassVar[int]
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    aggregator_id: str
    statistics_json: str
    cohort_json: str
    def __init__(self, orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., aggregator_id: _Optional[str] = ..., statistics_json: _Optional[str] = ..., cohort_json: _Optional[str] = ...) -> None: ...

class Stop(_message.Message):
    __slots__ = ("message", "failed", "without_models")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    WITHOUT_MODELS_FIELD_NUMBER: _ClassVar[int]
    message: str
    failed: bool
    without_models: bool
    def __init__(self, message: _Optional[str] = ..., failed: bool = ..., without_models: bool = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("kind", "round", "attempt", "model_id", "seed", "learning_rate", "state_round", "site_count", "score_tuned", "input", "known_epsilon", "exchange")
    KIND_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    STATE_ROUND_FIELD_NUMBER: _ClassVar[int]
    SITE_COUNT_FIELD_NUMBER: _ClassVar[int]
    SCORE_TUNED_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    KNOWN_EPSILON_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    kind: str
    round: int
    attempt: int
    model_id: str
    seed: int
    learning_rate: float
    state_round: int
    site_count: int
    score_tuned: bool
    input: Reference
    known_epsilon: float
    exchange: int
    def __init__(self, kind: _Optional[str] = ..., round: _Optional[int] = ..., attempt: _Optional[int] = ..., model_id: _Optional[str] = ..., seed: _Optional[int] = ..., learning_rate: _Optional[float] = ..., state_round: _Optional[int] = ..., site_count: _Optional[int] = ..., score_tuned: bool = ..., input: _Optional[_Union[Reference, _Mapping]] = ..., known_epsilon: _Optional[float] = ..., exchange: _Optional[int] = ...) -> None: ...

class Reference(_message.Message):
    __slots__ = ("round", "crc32", "owner")
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    round: int
    crc32: int
    owner: str
    def __init__(self, round: _Optional[int] = ..., crc32: _Optional[int] = ..., owner: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("order", "outcome", "weight", "metrics", "saved_state", "message", "traceback", "tuned", "is_lasting", "notices", "local_tensors", "software", "reason", "pooled", "epsilon", "is_budget_spent", "offer_json")
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    class PooledEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: PooledPart
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[PooledPart, _Mapping]] = ...) -> None: ...
    ORDER_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SAVED_STATE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    TRACEBACK_FIELD_NUMBER: _ClassVar[int]
    TUNED_FIELD_NUMBER: _ClassVar[int]
    IS_LASTING_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    LOCAL_TENSORS_FIELD_NUMBER: _ClassVar[int]
    SOFTWARE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    IS_BUDGET_SPENT_FIELD_NUMBER: _ClassVar[int]
    OFFER_JSON_FIELD_NUMBER: _ClassVar[int]
    order: Order
    outcome: str
    weight: float
    metrics: _containers.ScalarMap[str, float]
    saved_state: bool
    message: str
    traceback: str
    tuned: Report
    is_lasting: bool
    notices: _containers.RepeatedScalarFieldContainer[str]
    local_tensors: _containers.RepeatedScalarFieldContainer[str]
    software: Software
    reason: str
    pooled: _containers.MessageMap[str, PooledPart]
    epsilon: float
    is_budget_spent: bool
    offer_json: str
    def __init__(self, order: _Optional[_Union[Order, _Mapping]] = ..., outcome: _Optional[str] = ..., weight: _Optional[float] = ..., metrics: _Optional[_Mapping[str, float]] = ..., saved_state: bool = ..., message: _Optional[str] = ..., traceback: _Optional[str] = ..., tuned: _Optional[_Union[Report, _Mapping]] = ..., is_lasting: bool = ..., notices: _Optional[_Iterable[str]] = ..., local_tensors: _Optional[_Iterable[str]] = ..., software: _Optional[_Union[Software, _Mapping]] = ..., reason: _Optional[str] = ..., pooled: _Optional[_Mapping[str, PooledPart]] = ..., epsilon: _Optional[float] = ..., is_budget_spent: bool = ..., offer_json: _Optional[str] = ...) -> None: ...

class PooledPart(_message.Message):
    __slots__ = ("kind", "data")
    KIND_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    kind: str
    data: bytes
    def __init__(self, kind: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class Software(_message.Message):
    __slots__ = ("code", "image", "device")
    CODE_FIELD_NUMBER: _ClassVar[int]
    IMAGE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    code: str
    image: str
    device: str
    def __init__(self, code: _Optional[str] = ..., image: _Optional[str] = ..., device: _Optional[str] = ...) -> None: ...

class DownloadRequest(_message.Message):
    __slots__ = ("model_id", "held_model_id", "transfer_id", "credit")
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    HELD_MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    model_id: str
    held_model_id: str
    transfer_id: str
    credit: Credit
    def __init__(self, model_id: _Optional[str] = ..., held_model_id: _Optional[str] = ..., transfer_id: _Optional[str] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("offset", "received_bytes", "window_bytes", "holds_base", "is_link_slow")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    WINDOW_BYTES_FIELD_NUMBER: _ClassVar[int]
    HOLDS_BASE_FIELD_NUMBER: _ClassVar[int]
    IS_LINK_SLOW_FIELD_NUMBER: _ClassVar[int]
    offset: int
    received_bytes: int
    window_bytes: int
    holds_base: bool
    is_link_slow: bool
    def __init__(self, offset: _Optional[int] = ..., received_bytes: _Optional[int] = ..., window_bytes: _Optional[int] = ..., holds_base: bool = ..., is_link_slow: bool = ...) -> None: ...

class Start(_message.Message):
    __slots__ = ("transfer_id", "data_bytes")
    TRANSFER_ID_FIELD_NUMBER: _ClassVar[int]
    DATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    transfer_id: str
    data_bytes: int
    def __init__(self, transfer_id: _Optional[str] = ..., data_bytes: _Optional[int] = ...) -> None: ...

class Difference(_message.Message):
    __slots__ = ("data_bytes", "width")
    DATA_BYTES_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    data_bytes: int
    width: int
    def __init__(self, data_bytes: _Optional[int] = ..., width: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("report", "tensor_count", "headers", "delta_bytes", "keep_open", "start", "offset", "difference", "digest", "is_link_slow", "data")
    REPORT_FIELD_NUMBER: _ClassVar[int]
    TENSOR_COUNT_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    DELTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEEP_OPEN_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    IS_LINK_SLOW_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    report: Report
    tensor_count: int
    headers: _containers.RepeatedCompositeFieldContainer[TensorHeader]
    delta_bytes: _containers.RepeatedScalarFieldContainer[int]
    keep_open: bool
    start: Start
    offset: int
    difference: Difference
    digest: bytes
    is_link_slow: bool
    data: bytes
    def __init__(self, report: _Optional[_Union[Report, _Mapping]] = ..., tensor_count: _Optional[int] = ..., headers: _Optional[_Iterable[_Union[TensorHeader, _Mapping]]] = ..., delta_bytes: _Optional[_Iterable[int]] = ..., keep_open: bool = ..., start: _Optional[_Union[Start, _Mapping]] = ..., offset: _Optional[int] = ..., difference: _Optional[_Union[Difference, _Mapping]] = ..., digest: _Optional[bytes] = ..., is_link_slow: bool = ..., data: _Optional[bytes] = ...) -> None: ...

class TensorHeader(_message.Message):
    __slots__ = ("name", "dtype", "shape", "buffer", "tags", "pipeline", "payload_bytes", "section")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_BYTES_FIELD_NUMBER: _ClassVar[int]
    SECTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    buffer: bool
    tags: _containers.RepeatedScalarFieldContainer[str]
    pipeline: str
    payload_bytes: int
    section: str
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., buffer: bool = ..., tags: _Optional[_Iterable[str]] = ..., pipeline: _Optional[str] = ..., payload_bytes: _Optional[int] = ..., section: _Optional[str] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("verdict", "aggregator_id", "refusal", "stays_open", "credit")
    class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        VERDICT_UNSPECIFIED: _ClassVar[Receipt.Verdict]
        PROCEED: _ClassVar[Receipt.Verdict]
        COUNTED: _ClassVar[Receipt.Verdict]
        DUPLICATE: _ClassVar[Receipt.Verdict]
        LATE: _ClassVar[Receipt.Verdict]
    VERDICT_UNSPECIFIED: Receipt.Verdict
    PROCEED: Receipt.Verdict
    COUNTED: Receipt.Verdict
    DUPLICATE: Receipt.Verdict
    LATE: Receipt.Verdict
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    AGGREGATOR_ID_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    STAYS_OPEN_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    verdict: Receipt.Verdict
    aggregator_id: str
    refusal: str
    stays_open: bool
    credit: Credit
    def __init__(self, verdict: _Optional[_Union[Receipt.Verdict, str]] = ..., aggregator_id: _Optional[str] = ..., refusal: _Optional[str] = ..., stays_open: bool = ..., credit: _Optional[_Union[Credit, _Mapping]] = ...) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("speaks", "work_key", "renewal_key", "check_only")
    SPEAKS_FIELD_NUMBER: _ClassVar[int]
    WORK_KEY_FIELD_NUMBER: _ClassVar[int]
    RENEWAL_KEY_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    speaks: JoinRequest
    work_key: bytes
    renewal_key: bytes
    check_only: bool
    def __init__(self, speaks: _Optional[_Union[JoinRequest, _Mapping]] = ..., work_key: _Optional[bytes] = ..., renewal_key: _Optional[bytes] = ..., check_only: bool = ...) -> None: ...

class Grant(_message.Message):
    __slots__ = ("work_certificate", "work_seconds", "renewal_certificate", "welcome")
    WORK_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    WORK_SECONDS_FIELD_NUMBER: _ClassVar[int]
    RENEWAL_CERTIFICATE_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    work_certificate: bytes
    work_seconds: int
    renewal_certificate: bytes
    welcome: Welcome
    def __init__(self, work_certificate: _Optional[bytes] = ..., work_seconds: _Optional[int] = ..., renewal_certificate: _Optional[bytes] = ..., welcome: _Optional[_Union[Welcome, _Mapping]] = ...) -> None: ...

class BeatRequest(_message.Message):
    __slots__ = ("is_building",)
    IS_BUILDING_FIELD_NUMBER: _ClassVar[int]
    is_building: bool
    def __init__(self, is_building: bool = ...) -> None: ...

class BeatReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Status(_message.Message):
    __slots__ = ("json",)
    JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    def __init__(self, json: _Optional[str] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
