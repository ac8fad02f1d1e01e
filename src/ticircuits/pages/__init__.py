"""Report pages: sentences and figures, written from a study's tables."""
