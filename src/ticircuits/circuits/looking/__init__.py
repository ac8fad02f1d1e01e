"""Analyses that only watch: where heads look, what parts write, and what the weights say."""
