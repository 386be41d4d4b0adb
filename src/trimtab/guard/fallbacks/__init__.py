"""Call a model, and use a fallback when the guard rejects its prediction."""
