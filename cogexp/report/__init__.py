"""Showing results: in the terminal, on a page, in a card and on a dashboard. It decides nothing."""
