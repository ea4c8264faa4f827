"""Seeing inside a network: summaries, traces, diagnoses, plots and reports."""

from jaxnet.inspection import plots

__all__ = ["plots"]
