"""A pool of back ends that serve one policy: routing, health, and publishing new weights."""
