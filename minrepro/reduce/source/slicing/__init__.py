"""Cuts a small start from the user's code, with what the one traced run has shown of it."""
