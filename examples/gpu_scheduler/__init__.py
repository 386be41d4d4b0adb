"""An explainable GPU scheduler that trimtab monitors."""
