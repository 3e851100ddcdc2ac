"""labkit with transformers, which is imported only when it is needed, and with torch.distributed."""
