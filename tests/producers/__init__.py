"""Test messages in every format, serialized by the real producers' code wherever it can be installed."""
