"""Distributions, feature extractors and fast network passes."""
