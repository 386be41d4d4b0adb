"""Code shared by the examples: trials, deployment of the loop, policy comparison, tables and plots."""
