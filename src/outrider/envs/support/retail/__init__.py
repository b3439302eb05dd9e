"""The retail domain of tau2-bench (sierra-research/tau2-bench), read from its own data files."""
