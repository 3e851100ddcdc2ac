"""`labkit bench`: labkit beside other MoE kernels, on the same weights and inputs in the same run."""
