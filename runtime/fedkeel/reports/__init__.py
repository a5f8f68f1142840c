"""Turns result files into what people look at: a page, CSV, and TensorBoard's events."""
