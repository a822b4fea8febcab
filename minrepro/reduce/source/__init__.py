"""Reduces the user's own source: the fallback for failures that no traced Program shows."""
