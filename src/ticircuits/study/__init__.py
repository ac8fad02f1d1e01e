"""Whole studies: `reproduce`, `sweep` and `report`."""

from ticircuits.study.reports import report
from ticircuits.study.reproduction import reproduce
from ticircuits.study.sweep_results import Sweep, load_sweep
from ticircuits.study.sweeps import sweep

__all__ = ["Sweep", "load_sweep", "report", "reproduce", "sweep"]
