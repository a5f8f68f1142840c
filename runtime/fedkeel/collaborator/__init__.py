"""A site: its loop, its state, and the process in which its learner runs."""
