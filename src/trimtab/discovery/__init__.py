"""`trimtab init` and `trimtab check`: infer a configuration from sampled records, and test one against them."""
