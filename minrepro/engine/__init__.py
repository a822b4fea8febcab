"""Finds a script that shows a failure, minimizes it and verifies it. It serves any Subject and any Symptom."""
