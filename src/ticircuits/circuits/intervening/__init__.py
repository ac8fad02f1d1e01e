"""Analyses that change a pass: ablation and patching."""
