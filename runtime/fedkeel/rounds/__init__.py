"""The round engine, which runs any workflow.

It has no socket, file, clock or lock: the aggregator brings those.
"""
