"""Predictive autoscaling: provision for a calibrated load forecast, with reactive scaling as the fallback."""
