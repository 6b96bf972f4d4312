"""Number formats and quantization sensitivity."""
