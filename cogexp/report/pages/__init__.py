"""A comparison for people to read: in the terminal, as a page, and as spreadsheets."""
