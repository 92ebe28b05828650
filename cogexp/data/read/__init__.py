"""From a path to rows: one reader for each kind of file."""
