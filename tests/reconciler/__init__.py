"""The reconciler in this process, against a real API server and Job controller, with a clock of its own."""
