"""The operator: kopf wakes one level-triggered reconcile per Federation."""
