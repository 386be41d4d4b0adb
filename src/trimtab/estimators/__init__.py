"""The scoring side of each estimator, and the task interface."""
