"""Secure aggregation, as a layer around any workflow.

The workflow goes on asking for plain phases. This layer turns each one whose uploads are combined into three
steps, and then gives the workflow the result as if there had been one:

    offers   the sites do their tasks, keep the results, and report an entry
    seal     the cohort is stored, with the phase's reports, before any site hears of it
    masks    the cohort's members upload their results, masked for that cohort

An aggregator that restarts and finds the seal repeats only the last step. docs/security.md has the protocol.
"""
