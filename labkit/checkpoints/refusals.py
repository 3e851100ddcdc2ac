"""A refusal that knows which tensor it is about, so that the check-up can list it and go on."""

from ..errors import LabkitError


class TensorError(LabkitError):
    """`kind` is a finding's: see docs/checkup.md."""

    def __init__(self, message: str, key: str = "", kind: str = "") -> None:
        super().__init__(message)
        self.key = key
        self.kind = kind
