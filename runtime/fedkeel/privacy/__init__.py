"""Differential privacy at the level of a site: clipping, noise, sampling and the accountant."""
