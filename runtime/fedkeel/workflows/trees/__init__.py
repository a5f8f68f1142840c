"""The BoostedTrees workflow. `fedkeel/trees` has the arithmetic.

    round 0   the sites' columns have to agree, and bins are cut at pooled quantiles; that plan is committed
    round r   the sites send histograms for one level of tree r after another, and score the forest on their
              test tables; the forest is committed

A round needs every site, because its histograms are subtracted from one another.
"""
