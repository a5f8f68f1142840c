"""Rules that combine the sites' tensors, server optimizers, and schedules."""
