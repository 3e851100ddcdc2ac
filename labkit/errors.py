"""The one exception that bad input raises, and how other people's strings appear in a message."""


class LabkitError(ValueError):
    """Bad input. The message names the tensor, file or argument, and what was expected."""


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, line breaks included: a key may be any string."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
