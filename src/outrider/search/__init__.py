"""The document application: writing questions, tuning the pipeline, `learn`, `ask` and the MCP server."""
