"""Seeing inside a network: summaries, traces, diagnoses, plots and reports."""
