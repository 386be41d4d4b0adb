"""From labeled rows to policies: rolling sets, error estimators, conformal quantiles and the threshold tuner."""
