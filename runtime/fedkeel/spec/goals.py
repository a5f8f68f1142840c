"""Tells from a metric's name whether higher or lower is better.

It knows the names that scikit-learn, Keras, MONAI and Hugging Face use. A name is read as words, so that
`val_err` and `testMAE` are errors, and `answers` has nothing to do with `wer`.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from fedkeel.spec.evaluation import BestRule, Goal

_WORD = re.compile(r"neg(?!at)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_PREFIX = re.compile("^(validation|valid|val|test|train|eval|mean|avg)")
"""These prefixes are removed from a name that is written as one word, such as `valmae`."""
_POOLED_ENDING = re.compile("/(average_precision|(precision|recall|f1|dice)/(macro|[0-9]+))$")
"""The endings that fedkeel.metrics adds to a name. A plain metric may have them too."""
_LOWER_GROUP = re.compile(
    "(loss|error|entropy|perplexity|(?<![a-z])(r?mse|mae|mape|nll|ppl|[wc]er|brier)(?![a-z])).*/",
    re.IGNORECASE,
)
"""Before a slash, as in `error/f1/1`, these make the metric an error, as they did in the first release."""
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
"""A name with one of these words is derived from a metric, so either direction may be the better one."""


@dataclass(frozen=True)
class _Reading:
    """What a metric's name says about the better direction, and whether that can be relied on."""

    is_lower_better: bool
    is_sure: bool


@dataclass(frozen=True)
class _Term:
    """A known metric within a name. `start` is the index of its first word."""

    start: int
    is_lower_better: bool


def goal_of(metric: str, rule: BestRule | None, pooled_kind: str | None = None) -> Goal:
    """Return the goal that the manifest gives, or else the one that the metric's kind or name implies."""
    if rule and rule.goal:
        return rule.goal
    if pooled_kind in ("auroc", "confusion"):
        return "Maximize"
    return "Minimize" if _read_name(metric).is_lower_better else "Maximize"


def assumed_goal(rule: BestRule | None) -> str | None:
    """Return a warning if the manifest gives no goal and the metric's name does not settle it."""
    if rule is None or rule.goal or _read_name(rule.metric).is_sure:
        return None
    goal = goal_of(rule.metric, rule)
    direction = "higher" if goal == "Maximize" else "lower"
    may_be_pooled = goal == "Minimize" and _POOLED_ENDING.search(rule.metric)
    unless = " unless it is pooled" if may_be_pooled else ""
    return (
        f"The name {rule.metric!r} does not say which way is better, so {direction} is assumed ({goal})"
        f"{unless}; set spec.evaluation.best.goal to Maximize or Minimize"
    )


def _read_name(metric: str) -> _Reading:
    words = [word.lower() for word in _WORD.findall(metric)]
    # scikit-learn's D2 scores are named after the loss that they explain.
    if "d2" in map("".join, pairwise(words)) and "score" in words:
        return _Reading(is_lower_better=False, is_sure=True)
    terms = _terms(words)
    if not terms:
        is_like_a_loss = any(ending in metric.lower() for ending in _LOWER_ENDINGS)
        return _Reading(is_lower_better=is_like_a_loss, is_sure=False)
    is_sure = _DERIVED.isdisjoint(words)
    # `dice_loss` and `loss/dice` are both losses. Otherwise the last term says what the metric is.
    is_lower_better = "loss" in words or bool(_LOWER_GROUP.search(metric)) or terms[-1].is_lower_better
    terms_disagree = len({term.is_lower_better for term in terms}) > 1
    if terms_disagree and "loss" not in words:
        is_sure = False
    is_negated = any(word in ("neg", "negative") for word in words[: terms[0].start])
    if is_negated and not is_lower_better and "likelihood" not in words:
        # `neg_recall` is more likely the recall of the negative class.
        return _Reading(is_lower_better=False, is_sure=False)
    if is_negated:
        is_lower_better = not is_lower_better
    return _Reading(is_lower_better, is_sure)


def _terms(words: list[str]) -> list[_Term]:
    """Find the known terms among the words, from left to right. At each word the longest phrase wins."""
    found = []
    start = 0
    while start < len(words):
        for length in range(min(_LONGEST_PHRASE, len(words) - start), 0, -1):
            is_lower_better = _look_up(words[start : start + length])
            if is_lower_better is not None:
                found.append(_Term(start, is_lower_better))
                break
        start += length
    return found


def _look_up(words: list[str]) -> bool | None:
    """Return whether lower is better for the metric that these words spell, or None if it is unknown."""
    phrase = "".join(words)
    forms = {phrase, phrase.removesuffix("s")}
    if len(words) == 1:
        forms.add(_PREFIX.sub("", phrase))
        if any(form.endswith(_LOWER_ENDINGS) for form in forms):
            return True
    if forms & _LOWER:
        return True
    if forms & _HIGHER:
        return False
    return None
