"""`fedkeel site`: a member of a consortium, which enrols once and then decides on each run."""
