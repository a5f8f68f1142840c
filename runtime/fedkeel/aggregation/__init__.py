"""Rules that combine the sites' tensors."""
