"""The wire protocol: the .proto, chunked streams, and mTLS channels."""

import os

# gRPC reads these once, when it is first imported. No process of ours forks and then uses gRPC.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
