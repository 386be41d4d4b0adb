"""Realized and estimated metrics, such as recall and MAE, for each window, version and slice."""
