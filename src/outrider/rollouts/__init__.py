"""Playing episodes and keeping them."""
