"""The probe's TensorFlow side."""
