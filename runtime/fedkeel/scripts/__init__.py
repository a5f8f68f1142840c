"""Runs the user's own script as a site's learner: `learner.command` and `fedkeel.connect`."""
