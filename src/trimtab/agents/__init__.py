"""The worker: two Faust agents, and the checkpoints and offset commits that make them count each event exactly once."""
