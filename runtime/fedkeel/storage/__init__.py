"""Commits and model files."""
