"""One fitter for each error estimator, and the model selection among them. `registry` lists them."""
