"""The operator. It turns each Federation into pods, and reports how the run stands.

A change wakes the Federation's worker (`workers`), which makes a pass (`reconcile`). Each pass compares
what is in the cluster with the spec, whatever change woke it. A Federation's children are the objects
that the operator makes for it, such as Jobs, Services and Secrets. `consortia` does the same for
each Consortium.
"""
