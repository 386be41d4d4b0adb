"""Detectors that need no labels: on features, predictions, decisions and the arrival of traffic."""
