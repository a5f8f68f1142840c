"""The child process in which a site's learner runs, and the site's means of talking to it."""
