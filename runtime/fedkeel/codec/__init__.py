"""The TensorCodec, and one module per pipeline."""
