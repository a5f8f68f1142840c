"""Pure functions from a Federation to Kubernetes objects."""
