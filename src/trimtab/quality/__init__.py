"""Detectors of a model's errors: observed in labels, or estimated before labels arrive."""
