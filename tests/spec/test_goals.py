import pytest

from fedkeel.spec.evaluation import BestRule
from fedkeel.spec.goals import assumed_goal, goal_of

LOWER = """
    loss val_err testMAE valmae rmsle hd95 HD95 fid val_RMSE eval_loss logloss mlogloss dice_loss loss/iou
    top1_error binary_crossentropy mean_absolute_percentage_error kl_divergence squared_hinge false_negatives
    mean_poisson_deviance davies_bouldin_score brier_score_loss hausdorff_distance_95 mean_surface_distance
    assd eval_wer cer ter perplexity smape negative_log_likelihood neg_log_likelihood false_positive_rate
"""
HIGHER = """
    accuracy val_acc top5acc valAUC roc_auc_ovr f1_macro F1Score r2 d2_absolute_error_score d2_log_loss_score
    explained_variance adjusted_rand_score normalized_mutual_info_score matthews_corrcoef mean_io_u MeanIoU
    true_negatives negative_predictive_value val_mean_dice surface_dice psnr mAP50 eval_rougeLsum rouge1
    sacrebleu exact_match spearmanr log_likelihood cosine_similarity neg_negative_likelihood_ratio
    negloss test_neg_mean_squared_error neg_root_mean_squared_log_error
"""


@pytest.mark.parametrize(
    ("names", "goal"), [(LOWER, "Minimize"), (HIGHER, "Maximize")], ids=["lower", "higher"]
)
def test_the_names_of_common_libraries_are_known(names, goal):
    rules = [BestRule(metric=name) for name in names.split()]
    assert [rule.metric for rule in rules if goal_of(rule.metric, rule) != goal] == []
    assert [rule.metric for rule in rules if assumed_goal(rule)] == []


def test_every_scorer_of_scikit_learn_is_maximized():
    from sklearn.metrics import get_scorer_names

    rules = [BestRule(metric=name) for name in get_scorer_names()]
    assert [rule.metric for rule in rules if goal_of(rule.metric, rule) != "Maximize"] == []
    assert [rule.metric for rule in rules if assumed_goal(rule)] == []


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("answers", "higher"),
        ("days_in_hospital", "higher"),
        ("accuracy_gap", "higher"),
        ("error_detection_f1", "higher"),
        ("neg_recall", "higher"),
        ("lossrate", "lower"),
    ],
)
def test_an_assumed_goal_is_told_unless_the_manifest_gives_one(name, word):
    assert f"so {word} is assumed" in assumed_goal(BestRule(metric=name))
    assert assumed_goal(BestRule(metric=name, goal="Minimize")) is None
