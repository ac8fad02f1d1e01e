"""Whole studies: `reproduce`, `sweep` and `report`."""

from ticircuits.study.reports import report
from ticircuits.study.reproduction import reproduce

__all__ = ["report", "reproduce"]
