"""What does the arithmetic. Each backend implements `base.Backend`."""
