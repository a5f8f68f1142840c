"""The round state machine. It has no socket, file, clock or lock: callers bring those."""
