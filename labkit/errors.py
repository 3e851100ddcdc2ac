"""The one exception that bad input raises, and how other people's strings appear in a message."""

import linecache
from traceback import walk_tb


class LabkitError(ValueError):
    """Bad input. The message names the tensor, file or argument, and what was expected."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback: the message, and the lines of the user's cells that led to it."""
        frames = [
            (frame, line)
            for frame, line in walk_tb(self.__traceback__)
            if frame.f_globals.get("__name__") == "__main__"
        ]
        places = [
            f"  line {line}: {linecache.getline(frame.f_code.co_filename, line).strip()}" for frame, line in frames
        ]
        return [f"\x1b[31mLabkitError\x1b[0m: {self}", *places]


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, line breaks included: a key may be any string."""
    return text if text.isprintable() else "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
