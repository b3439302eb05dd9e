"""Chat formats: messages into tokens through the template of a model, and sampled text back into messages."""
