"""Copies a stored run to an MLflow server, over its REST API."""
