"""Playing episodes: the agent loop, the recorder, and the runner, here or on Ray."""
