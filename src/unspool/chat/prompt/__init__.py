"""From a history to a prompt: rendering the chat template, and choosing the turns that fit."""
