"""What writes the agent's messages: the embedded engine, a chat endpoint or a script."""
