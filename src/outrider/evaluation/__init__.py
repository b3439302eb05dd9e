"""Metrics, intervals and paired comparisons over episodes."""
