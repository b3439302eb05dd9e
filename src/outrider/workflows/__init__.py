"""Whole jobs that join several packages. Each command calls one of these."""
