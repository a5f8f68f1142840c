"""A site's table, and the figures that it may give out about it."""
