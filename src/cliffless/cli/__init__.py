"""The `cliffless` command."""
