"""Function calling: how templates write calls, and whether a reply makes the right ones."""
