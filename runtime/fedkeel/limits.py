"""Bounds on input, set well above real use. docs/reliability.md lists them."""

MAX_MANIFEST_BYTES = 3 * 2**20
MAX_MANIFEST_DEPTH = 64
MAX_MANIFEST_VALUES = 200_000
MAX_COLLABORATOR_ENTRIES = 256
MAX_ROUNDS = 1_000_000
MAX_SITES = 10_000
MAX_PODS = 256
"""How many pods one site may have."""
MAX_CROSS_SITES = 256
MAX_COHORT = 1000
"""How many sites may train under secure aggregation."""
MAX_MASKED_SUMS = 1000
"""How many named sums an answer may have under secure aggregation."""
MAX_COHORT_BYTES = 3 * 2**20
"""For the entries of a cohort, which travel in one message."""
MAX_PEERS = 100
"""How many other sites a site.yaml may pin."""
MAX_MEMBERS = 100
"""How many members a consortium may have."""
MAX_OFFERS = 1000
"""How many unfinished runs a member of a consortium is offered."""
MAX_GROUPS = 16
MAX_PATTERNS = 256
MAX_DEADLINE_SECONDS = 365 * 86_400
MAX_URL_CHARS = 8192
MAX_SCRIPT_CLOSE_SECONDS = 60
"""How long the code after a script's loop over the tasks may run."""

MAX_TENSORS = 100_000
MAX_TENSOR_NAME_BYTES = 1024
MAX_TENSOR_RANK = 32

MAX_JSON_BYTES = 2**24
"""For a workflow's question, its state and its result, each without its arrays."""

MAX_COLUMNS = 2000
MAX_COLUMN_NAME_CHARS = 256
"""Also for the name of a category."""
MAX_CATEGORIES = 1000
MAX_HISTOGRAM_BINS = 256
MAX_MIN_COUNT = 1_000_000
MAX_TASK_STATISTICS_BYTES = 2**21
MAX_TREE_DEPTH = 12
MAX_TREE_BINS = 1024

MAX_METRICS = 256
MAX_METRIC_NAME_CHARS = 128
MAX_WEIGHT = 1e18
MAX_POOLED_BYTES = 2**20
"""For the counts of all pooled metrics in one result."""
MAX_CLASSES = 128
MAX_NAMED_CLASSES = 32
"""A confusion matrix with more classes gives no metrics by class."""

MAX_MESSAGE_CHARS = 1000
MAX_NOTICES = 10
MAX_TRACEBACK_CHARS = 8000
MAX_CONNECTIONS_PER_SITE = 8
"""A site uses one, and up to three while it renews its certificate."""
MAX_CONNECT_SECONDS = 20
"""The time for TCP, a proxy and TLS together. A network path that always needs longer cannot be used."""
