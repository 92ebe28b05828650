"""Intervals, verdicts and the pick, as pure functions of scores."""
