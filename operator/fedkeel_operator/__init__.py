"""The Kubernetes side of fedkeel. Nothing here is public Python API."""
