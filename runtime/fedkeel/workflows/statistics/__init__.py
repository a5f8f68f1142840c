"""Describes the sites' tables as if they were one. `tables/describer.py` has the sites' side.

columns.py      the sites say which columns they have, and those have to agree
totals.py       the questions for means and deviations
categories.py   the search for the names of categories
ranks.py        the search for the value at a rank, which gives the quantiles
figures.py      the question for histograms and other counts, and the content of statistics.json
workflow.py     the Statistics workflow, and the same figures before a model is trained
"""
