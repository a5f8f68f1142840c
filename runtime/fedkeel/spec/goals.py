"""Tells from a metric's name whether higher or lower is better.

It knows the names that scikit-learn, Keras, MONAI and Hugging Face use. A name is read as words, so that
`val_err` and `testMAE` are errors, and `answers` has nothing to do with `wer`.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from fedkeel.spec.schema import BestRule, Goal

_WORD = re.compile(r"neg(?!at)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_SPLIT = re.compile("^(validation|valid|val|test|train|eval|mean|avg)")
"""Starts a name that is written as one word, such as `valmae`."""
_LONGEST_PHRASE = 4


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_LOWER = _words(
    """
    err mae mse rmse nmse nrmse msle rmsle rmspe mape smape wape mase medae sse rss rms
    nll ce bce cce xent ppl bpc bpb kl kld jsd huber hinge logcosh poisson pinball brier crps ece aic bic
    cost regret hamming inertia daviesbouldin negativelikelihoodratio misclassification
    wer cer ter mer wil eer fpr fnr fdr falsepositive falsenegative falsediscovery falseomission
    missrate fallout hd hausdorff asd assd fid kid mmd lpips frechet wasserstein epe
    """
)
_LOWER_ENDINGS = ("loss", "error", "entropy", "perplexity", "deviance", "divergence", "distance")
"""These also end longer words, such as `logloss` and `crossentropy`."""
_HIGHER = _words(
    """
    acc accuracy precision recall sensitivity specificity f1 fbeta fscore fmeasure tpr tnr ppv npv
    truepositive truenegative predictivevalue negativepredictivevalue positivelikelihoodratio
    threatscore informedness markedness
    auc auroc aucroc rocauc aucpr prauc auprc roc prc froc ap map mar mrr dcg ndcg hit
    dice dsc nsd iou miou jaccard panoptic psnr ssim msssim similarity
    r2 rsquared explainedvariance corr corrcoef correlation mcc matthews pearson pearsonr spearman spearmanr
    kappa concordance cindex likelihood loglik elbo reward
    silhouette calinskiharabasz fowlkesmallows rand ari nmi ami mutualinfo homogeneity completeness vmeasure
    bleu sacrebleu gleu bleurt rouge rougel rougelsum meteor chrf bertscore comet sari mauve exactmatch em
    """
)
_DERIVED = frozenset({"minus", "inverse", "inv", "gap", "drop", "diff", "difference", "delta", "gain", "std"})
"""With one of these the name is that of something made from a metric, which may run either way."""


@dataclass(frozen=True)
class _Reading:
    is_lower_better: bool
    is_sure: bool


def goal_of(metric: str, rule: BestRule | None) -> Goal:
    if rule and rule.goal:
        return rule.goal
    return "Minimize" if _read(metric).is_lower_better else "Maximize"


def assumed_goal(rule: BestRule | None) -> str | None:
    """A warning for the user, if the manifest gives no goal and the metric's name does not settle it."""
    if rule is None or rule.goal or _read(rule.metric).is_sure:
        return None
    goal = goal_of(rule.metric, rule)
    direction = "higher" if goal == "Maximize" else "lower"
    return (
        f"The name {rule.metric!r} does not say which way is better, so {direction} is assumed ({goal}); "
        "set spec.evaluation.best.goal to Maximize or Minimize"
    )


def _read(metric: str) -> _Reading:
    words = [word.lower() for word in _WORD.findall(metric)]
    # scikit-learn's D2 scores are named after the loss that they explain.
    if "d2" in map("".join, pairwise(words)) and "score" in words:
        return _Reading(is_lower_better=False, is_sure=True)
    terms = _terms(words)
    if not terms:
        return _Reading(any(ending in metric.lower() for ending in _LOWER_ENDINGS), is_sure=False)
    is_sure = _DERIVED.isdisjoint(words)
    # `dice_loss` and `loss/dice` are both losses. Otherwise the last term says what the metric is.
    is_lower_better = "loss" in words or terms[-1][1]
    if "loss" not in words and len({is_lower for _, is_lower in terms}) > 1:
        is_sure = False
    first_term, _ = terms[0]
    is_negated = not {"neg", "negative"}.isdisjoint(words[:first_term])
    if is_negated and not is_lower_better and "likelihood" not in words:
        # `neg_recall` is more likely the recall of the negative class.
        return _Reading(is_lower_better=False, is_sure=False)
    return _Reading(is_lower_better != is_negated, is_sure)


def _terms(words: list[str]) -> list[tuple[int, bool]]:
    """For each known term, where it starts and whether lower is better. The longest phrase comes first."""
    found = []
    start = 0
    while start < len(words):
        for length in range(min(_LONGEST_PHRASE, len(words) - start), 0, -1):
            is_lower_better = _look_up(words[start : start + length])
            if is_lower_better is not None:
                found.append((start, is_lower_better))
                break
        start += length
    return found


def _look_up(words: list[str]) -> bool | None:
    phrase = "".join(words)
    forms = {phrase, phrase.removesuffix("s")}
    if len(words) == 1:
        forms.add(_SPLIT.sub("", phrase))
        if any(form.endswith(_LOWER_ENDINGS) for form in forms):
            return True
    if forms & _LOWER:
        return True
    return False if forms & _HIGHER else None
