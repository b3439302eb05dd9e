"""Built-in environments, found by entry point like anyone's plug-in."""
