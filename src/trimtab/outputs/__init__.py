"""Output for people and their tools: metrics, terminal text, logs and notifications."""
