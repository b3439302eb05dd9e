"""Inference servers as back ends, on their stock routes. Token servers share one reading of a reply."""
