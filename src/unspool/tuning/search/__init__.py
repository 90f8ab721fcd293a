"""The hyperparameter search on Optuna, and the final check of its winners."""
