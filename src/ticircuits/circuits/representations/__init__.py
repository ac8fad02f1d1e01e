"""Analyses of what activations represent."""
