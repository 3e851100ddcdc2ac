"""Having transformers load from one of our sources."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..checkpoints.blocks import Block
from ..checkpoints.checkpoint import Checkpoint, Matrix, Piece, prefetch
from ..checkpoints.hub import Hub
from ..checkpoints.schemes import detect, read_values
from ..checkpoints.sources import DTYPES, INDEX, Source
from ..errors import LabkitError
from ..formats.integer import WORD_BITS

# MERGED The optional dependency on transformers.


def import_transformers(purpose: str) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise LabkitError(f"{purpose} needs transformers: pip install 'labkit[transformers]' ({error})") from error
    return transformers


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Without progress bars, and without the report on the weights that were left out on purpose."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


# MERGED A checkpoint's tensors outside the routed experts, as plain tensors that transformers can load on any device.


_EMBEDDING_OR_LAYER = re.compile(r"embed\w*\.|layers\.(?P<layer>[0-9]+)\.")
_ROUTED_EXPERTS = re.compile(r"\.(experts|input_linear|output_linear)\.")
_CODES = ("weight", "weight_packed", "qweight")
_CODE_DTYPES = ("F8_E4M3", "U8", "I8", "I32")
_BESIDE_THE_MATRIX = ("bias", "e_score_correction_bias", "tid2eid", "k_scale", "v_scale")


def comes_before(name: str, layer: int) -> bool:
    """Whether a tensor, named from the language model down, is the embedding or is in a layer up to that one."""
    match = _EMBEDDING_OR_LAYER.match(name)
    return match is not None and int(match["layer"] or 0) <= layer


def read_dense_weights(block: Block) -> dict[str, Tensor]:
    """Up to the block's layer, named from the language model down. Quantized matrices take the embedding's dtype."""
    checkpoint = block.checkpoint
    prefix = block.prefix.rpartition("layers.")[0]
    modules: dict[str, dict[str, Piece]] = defaultdict(dict)
    for key, shard in _all_keys(checkpoint).items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and comes_before(name, block.layer) and not _ROUTED_EXPERTS.search(name):
            module, _, suffix = name.rpartition(".")
            entry = checkpoint.entry(key) if key in checkpoint.shard_of else checkpoint.header(shard)[key]
            modules[module][suffix] = Piece(checkpoint.source, entry).expect(DTYPES)
    embeddings = [pieces["weight"] for module, pieces in modules.items() if module.startswith("embed")]
    if not embeddings:
        raise LabkitError(f"{checkpoint.source.location} has no {prefix}embed_tokens: reading text takes a whole model")
    prefetch(piece for pieces in modules.values() for piece in pieces.values())
    dtype = embeddings[0].dtype if embeddings[0].dtype.itemsize > 1 else torch.bfloat16
    return {
        f"{module}.{suffix}": tensor
        for module, pieces in modules.items()
        for suffix, tensor in _read_module(checkpoint, prefix + module, pieces, dtype).items()
    }


def _all_keys(checkpoint: Checkpoint) -> Mapping[str, str]:
    """With their shards. Without an index, the checkpoint lists only the layers' keys."""
    files = checkpoint.weight_files
    if files == [INDEX]:
        return checkpoint.shard_of
    return {key: shard for shard in files for key in checkpoint.header(shard)}


def _read_module(
    checkpoint: Checkpoint, module: str, pieces: dict[str, Piece], dtype: torch.dtype
) -> dict[str, Tensor]:
    codes = next((suffix for suffix in _CODES if suffix in pieces), "")
    if not codes or pieces[codes].entry.dtype not in _CODE_DTYPES:
        return {suffix: piece.read() for suffix, piece in pieces.items()}
    parts = {suffix: piece for suffix, piece in pieces.items() if suffix not in _BESIDE_THE_MATRIX}
    matrix = Matrix(checkpoint, module, parts, *_shape_of(checkpoint, module, parts, codes))
    others = {suffix: piece.read() for suffix, piece in pieces.items() if suffix not in parts}
    return {"weight": read_values(detect(matrix)).to(dtype), **others}


def _shape_of(checkpoint: Checkpoint, module: str, parts: dict[str, Piece], codes: str) -> tuple[int, int]:
    """[N, K]. The config gives it only for experts; `detect` then holds each part to it."""
    if len(parts[codes].shape) != 2:
        raise parts[codes].wrong_shape("a matrix")
    first, second = parts[codes].shape
    if parts[codes].entry.dtype != "I32":
        return first, second if parts[codes].entry.dtype == "F8_E4M3" else 2 * second
    if "weight_shape" in parts:
        rows, columns = parts["weight_shape"].expect(["I32", "I64"], [2]).read().tolist()
        return rows, columns
    rules = checkpoint.quantization.rules_for(module, "int")
    per_word = WORD_BITS // (rules[0].bits if rules else 4)
    if codes == "weight_packed":
        return first, second * per_word
    if checkpoint.quantization.method == "awq":
        return second * per_word, first
    return second, first * per_word  # GPTQ


# MERGED Having transformers load from one of our sources.


_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_FIRST_CHARACTERS = 2**16
_UNSETTLED_TOKENS = 256  # those before a cut, which what follows might have changed


def from_pretrained(loader: Any, source: Source, **options: Any) -> Any:
    """`loader` is one of transformers' Auto classes. A checkpoint's own code never runs."""
    name, _, revision = source.pinned.partition("@") if isinstance(source, Hub) else (source.location, "", "")
    return loader.from_pretrained(name, revision=revision or "main", trust_remote_code=False, **options)


def refuse_missing(source: Source, names: Iterable[str]) -> None:
    """transformers fills what it does not find with random numbers."""
    if missing := sorted(names):
        raise LabkitError(f"transformers found no {missing[0]} in {source.location}: reading text takes a whole model")


def clean_text(text: object) -> str:
    if not isinstance(text, str):
        raise LabkitError(f"text is a {type(text).__name__}: expected a string, such as a file's contents")
    cleaned = text.removeprefix("\ufeff").replace("\r\n", "\n")  # how the file was saved is no part of what it says
    if not cleaned.strip():
        raise LabkitError("the text is empty: the model needs something to read")
    return cleaned


class Tokens(NamedTuple):
    ids: Tensor  # [T]
    total: int | None  # in the whole text; None if it goes on past what was looked at


def tokenize(transformers: Any, source: Source, text: str, most: int) -> Tokens:
    """The first `most` tokens. A tokenizer takes some 200 bytes for each character, so it sees little beyond them."""
    # Without these files transformers makes up a tokenizer that knows no words.
    if source.first_of(*_TOKENIZER_FILES) is None:
        raise LabkitError(f"{source.location} has no tokenizer to read text with: expected {_TOKENIZER_FILES[0]} in it")
    with blamed_on_transformers(source, "load the tokenizer of"):
        tokenizer = from_pretrained(transformers.AutoTokenizer, source)
    length = _FIRST_CHARACTERS
    while True:
        with blamed_on_transformers(source, "tokenize the text for"):
            ids = tokenizer(text[:length])["input_ids"]
        if length >= len(text) or len(ids) > most + _UNSETTLED_TOKENS:
            return Tokens(torch.tensor(ids[:most], dtype=torch.int64), len(ids) if length >= len(text) else None)
        length *= 2


@contextmanager
def blamed_on_transformers(source: Source, verb: str) -> Iterator[None]:
    try:
        yield
    except LabkitError:
        raise
    except Exception as error:  # it has no error class of its own
        raise LabkitError(f"transformers cannot {verb} {source.location}: {type(error).__name__}: {error}") from error
