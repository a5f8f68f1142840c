"""One handler for each kind of task. They run in the learner's process, and `executor.py` has their table."""
