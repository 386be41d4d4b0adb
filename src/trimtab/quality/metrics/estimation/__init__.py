"""Estimates of a window's metrics before its labels arrive."""
