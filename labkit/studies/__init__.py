"""The experiments that the notebooks and the recorder share. Notebooks reach them through `labkit.notebook`."""
