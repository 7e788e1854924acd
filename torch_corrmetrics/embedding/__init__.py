"""Metrics of how much of the structure of the data an embedding preserves."""
