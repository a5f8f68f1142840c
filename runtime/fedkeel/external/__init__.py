"""What `fedkeel join` does around a site's work: its keys, its way in, and its own manifest."""
