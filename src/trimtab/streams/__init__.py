"""Bytes to blocks, and blocks to labeled rows, with no I/O."""
