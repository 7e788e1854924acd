"""What every metric shares: its state, its functional form, input validation, and the adapter to torchmetrics."""
