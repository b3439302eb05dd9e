"""What writes the agent's messages: the embedded engine, an inference server, a chat endpoint or a script."""
