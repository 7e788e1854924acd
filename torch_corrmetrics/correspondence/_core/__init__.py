"""Input handling and base classes of the correspondence metrics."""
