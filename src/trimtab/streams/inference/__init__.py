"""Infer a model's task, classes and feature types. `init`, `check`, workers and `replay` all use this package."""
