"""Llama's and Qwen's layers, and any model's adapters, fused, with a backward pass written by hand."""
