"""The arithmetic and the rules of secure aggregation, which sites and the aggregator share.

Nothing here touches a file or a socket. docs/security.md has the protocol.
"""
