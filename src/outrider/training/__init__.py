"""The warm start and GRPO."""
