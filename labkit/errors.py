"""The one exception that bad input raises."""


class LabkitError(ValueError):
    """Bad input. The message names the tensor, file or argument, and what was expected."""
