"""The format on disk, as docs/format.md specifies it. It knows values and tensors, not models."""
