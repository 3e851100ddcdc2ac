"""`check_kernel` and `interpret`: someone else's kernel, put through hard cases."""
