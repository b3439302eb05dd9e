"""What differs between the providers of "OpenAI-compatible" chat, learnt from their replies."""
