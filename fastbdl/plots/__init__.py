"""Plots. Each function returns a matplotlib `Figure`: call its `savefig`."""
