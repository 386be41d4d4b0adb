"""Server capacity planning: use a Bayesian neural network's prediction, or run the benchmark."""
