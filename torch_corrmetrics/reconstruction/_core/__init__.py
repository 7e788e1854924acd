"""What the reconstruction metrics are built on."""
