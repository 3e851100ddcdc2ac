"""`diagnose`: replay the reference with each known mistake, and name the one that explains an output."""
