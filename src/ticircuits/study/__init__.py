"""Running studies: the measures of a run, their verdicts, and sweeps."""
