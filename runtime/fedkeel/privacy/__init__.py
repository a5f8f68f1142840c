"""Differential privacy: clipping, noise, sampling, and the accountants for sites and for records."""
