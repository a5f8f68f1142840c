"""The arithmetic of pooled metrics: what each site counts, and what the merged counts say."""
