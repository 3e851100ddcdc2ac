"""The check-up: what is wrong with a checkpoint's files.

survey walks the layers. opening and inventory find each layer's matrices, whatever is broken. Four kinds of check
follow: declarations (the config against the tensors), values (each tensor's bits), neighbours (an expert against
its layer) and originals (a matrix against the unquantized one). results and wording say what was found.
"""

from .survey import checkup

__all__ = ["checkup"]
