"""Inference servers as back ends, on their stock routes."""
