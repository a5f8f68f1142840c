"""The server.

Its driver runs the round machine, its worker keeps the tensors and the store, and rpc/ talks to sites.
"""
