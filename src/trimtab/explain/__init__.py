"""Explain why one request got its verdict."""
