"""Strategies on outside engines. The registry loads them by name, as it does a plug-in."""
