"""Run a monitor over recorded events, to show what it would have decided."""
