"""A site's side of secure aggregation. docs/security.md has the protocol.

`holding.py` runs a task and keeps its result. `uploading.py` pledges that result to one cohort, and masks it.
`files.py` keeps both on disk, and `guard.py` lets nothing else out. `turns.py` keeps two copies of a site
that pins from working at once.
"""
