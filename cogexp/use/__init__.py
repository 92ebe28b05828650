"""Putting a finished file to use."""
