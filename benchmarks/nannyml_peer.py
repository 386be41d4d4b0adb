"""NannyML's estimated and realized performance, with its defaults. It runs in a separate virtual environment.

`python nannyml_peer.py` reads one JSON request from each line of standard input, and prints one JSON response for it.
benchmarks/quality.py builds the requests. This file must run on Python 3.12.
"""

import json
import os
import sys

import pandas as pd

# Its usage logging would send events to its vendor, and query cloud metadata addresses.
os.environ["NML_DISABLE_USAGE_LOGGING"] = os.environ["DO_NOT_TRACK"] = "1"

import nannyml


def evaluate_request(request):
    """Return each chunk's values and alerts by metric: estimated by CBPE or DLE, and realized."""
    reference, analysis = (pd.DataFrame(request[name]) for name in ("reference", "analysis"))
    options = {"y_pred": "prediction", "y_true": "label", "metrics": request["metrics"]}
    options["chunk_size"] = request["chunk_size"]
    if "score" in reference:
        options |= {"y_pred_proba": "score", "problem_type": "classification_binary"}
        estimator, calculator = nannyml.CBPE(**options), nannyml.PerformanceCalculator(**options)
    else:
        estimator = nannyml.DLE(feature_column_names=request["features"], **options)
        calculator = nannyml.PerformanceCalculator(problem_type="regression", **options)
    results = {
        "estimated": estimator.fit(reference.copy()).estimate(analysis.drop(columns="label")),
        "realized": calculator.fit(reference.copy()).calculate(analysis),
    }
    tables = {name: result.filter(period="analysis").to_df() for name, result in results.items()}
    return {
        name: {field: {metric: table[metric, field].tolist() for metric in request["metrics"]} for field in fields}
        for (name, table), fields in zip(tables.items(), [("value", "alert"), ("alert",)], strict=True)
    }


if __name__ == "__main__":
    responses, sys.stdout = sys.stdout, sys.stderr  # LightGBM logs to standard output.
    for line in sys.stdin:
        print(json.dumps(evaluate_request(json.loads(line))), file=responses, flush=True)
