"""Plots. Each function returns a matplotlib `Figure`: call its `savefig`."""

from fastbdl.plots.svgd import calibration, particle_cloud, predictive_bands, svgd_history

__all__ = [
    "calibration",
    "particle_cloud",
    "predictive_bands",
    "svgd_history",
]
