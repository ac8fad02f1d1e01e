"""Analyses of the edges between parts, up to whole circuits."""
