"""The probe's PyTorch side."""
