"""The records in which a run reports on itself: history lines and live status."""
