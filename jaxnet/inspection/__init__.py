"""Seeing inside a network: summaries, traces, diagnoses, plots and reports."""

import lazy_loader

__getattr__ = lazy_loader.attach(__name__, ["plots"])[0]  # for `jn.plots`
