"""Metrics of a map between two 3D shapes."""
