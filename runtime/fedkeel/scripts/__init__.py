"""Runs the user's own script as a site's learner: `learner.command` and `fedkeel.connect`.

To the rest of a site, a script is one more Learner. `learner.py` runs in the learner's process, starts the
command and forwards each call to it. So the site's state, filters and policy stay outside the script.

`site.py` runs in the script, and turns those calls into a loop over tasks. Under torchrun, rank 0 alone is
connected to the site, and `ranks.py` passes each call on to the other ranks.
"""
