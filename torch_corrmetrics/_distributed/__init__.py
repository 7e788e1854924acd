"""Collectives, process groups, and the removal of rows that a launcher duplicates across ranks."""
