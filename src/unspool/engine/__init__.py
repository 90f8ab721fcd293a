"""The engine: one thread that schedules, runs the model and samples. See docs/architecture.md."""
