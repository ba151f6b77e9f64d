"""Certifying and learning policies from logged steps."""
