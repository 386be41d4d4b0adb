"""Benchmarks. Where trimtab has a peer, both are measured in the same run. `make bench` runs them all."""
