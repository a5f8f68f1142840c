"""The names of the files that a run leaves in its output folder, and that `fetch` brings."""

HISTORY = "history.jsonl"
SPEC = "run-spec.json"
FAILURE = "run-failure.txt"
OF_EVERY_RUN = (HISTORY, SPEC, FAILURE)

LAST = "last.safetensors"
BEST = "best.safetensors"
CROSS_SITE = "cross-site.json"
STATISTICS = "statistics.json"
LAST_TREES = "last.xgboost.json"
BEST_TREES = "best.xgboost.json"
RESULT_JSON = "result.json"
RESULT_TENSORS = "result.safetensors"
