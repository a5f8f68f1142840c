"""Puts into words how far a transfer is."""

PROGRESS_SECONDS = 5
"""A transfer that takes longer than this has its progress shown, and updated this often."""


def how_far(done_bytes: int, total_bytes: int) -> str:
    return f"{done_bytes / 1e6:,.1f} of {total_bytes / 1e6:,.1f} MB"
