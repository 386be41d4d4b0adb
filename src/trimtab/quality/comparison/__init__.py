"""Compare two versions of a model on labeled requests. `verdict.compare_versions` is the entry point."""
