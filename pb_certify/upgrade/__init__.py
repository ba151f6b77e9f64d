"""Bringing the checkpoints of earlier releases up to date."""
