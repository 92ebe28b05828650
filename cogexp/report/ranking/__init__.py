"""From run folders to a pick: reading them, ranking their files, and saying why."""
