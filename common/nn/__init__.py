"""Plain PyTorch layers that several models use."""
