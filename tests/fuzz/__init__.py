"""Feeds arbitrary bytes to the decoders of chunks and of every codec."""
