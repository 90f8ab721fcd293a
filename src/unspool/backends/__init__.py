"""The libraries that run the model. Each backend implements `base.Backend`."""
