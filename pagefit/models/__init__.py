"""Checkpoints, their geometry, adapters onto mlx-lm's layers, and chat formats."""
