"""What detectors share: their interface, their inputs and findings, windows, histograms and cause analysis."""
