"""Smaller models for one task: vocabulary trimming, structured pruning, and the search."""
