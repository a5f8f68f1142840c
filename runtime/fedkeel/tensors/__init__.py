"""Tensors: their types, a model's layout, their keys, and where they are held."""
