"""From a prompt to token ids and their weights."""
