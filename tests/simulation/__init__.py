"""Whole runs on a virtual clock, under faults drawn from a seed.

The aggregator, its gRPC handlers, the store, the sites' loop, their executor and their state are the real
ones. Only the clock, gRPC's transport and the learner's child process are stood in for, and the disk's
system calls are intercepted.
"""
