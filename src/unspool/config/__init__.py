"""How options are declared, their other names, and the settings for loading a model."""
