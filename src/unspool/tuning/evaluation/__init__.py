"""Evaluating samplers: generating outputs for the cases, locally or remotely, and scoring them."""
