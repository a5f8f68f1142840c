"""The arithmetic of boosted trees. `workflows/trees` puts it in order."""
