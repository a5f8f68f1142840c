"""The Train workflow.

    first model   one site makes model 0, which is committed
    round r       the sites score model r-1 and train it; their updates become model r, which is committed
    last scores   the sites score the last model
    closing       sites save or exchange models, if the manifest asks for that; then the last commit is made

Scoring and training share one phase, so that a site downloads each model once. If the scores of model r-1
trigger early stopping, the training of round r is discarded and the run goes straight to its closing.
"""
