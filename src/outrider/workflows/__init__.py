"""Whole jobs that join several packages. Each command calls one of these."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
