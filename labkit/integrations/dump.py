"""`dump`: save what each MoE block of a running torch model takes and gives, for `labkit diagnose`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from ..checkpoints.loading import Location, read_path
from ..errors import LabkitError
from ..files import make_folder, replacing

_HEADER = "labkit_dump"  # its value is the format
_ENOUGH_TOKENS = 2048  # of a layer. A call is never cut, since a kernel's last tile is where it goes wrong
# After a family's name, as in Glm4MoeMLP, "MoeMLP" is that family's dense MLP.
_BLOCK_CLASS = re.compile(r"(?:moe(?:block|layer)?|^moemlp|experts)$", re.IGNORECASE)
_ATTENTION = re.compile(r"attn|attention")
_NUMBERED_OUTSIDE_EXPERTS = re.compile(r"(?:(?!\w*expert)\w+\.)*[0-9]+\b")


@contextmanager
def dump(model: Module, folder: Location) -> Iterator[None]:
    """Within this context, record the model's MoE blocks. At its end, write `layer_<n>.safetensors` for each.

    A file has `x` and `output` as [T, H], and `input_ids`, `topk_weights` and `topk_ids` where they can be had. Calls
    are joined until a layer has 2,048 tokens. Under torch.distributed each rank writes into `rank_<r>`. An earlier
    dump in the folder is replaced.
    """
    if not isinstance(model, Module):
        raise LabkitError(f"model is a {type(model).__name__}: expected a torch.nn.Module")
    blocks = _find_blocks(model)
    path, *abandoned = _folders(read_path("folder", folder))
    make_folder(path)
    earlier = {file for each in (path, *abandoned) for file in _earlier_dump(each)}
    latest: dict[str, Tensor] = {}  # of the model's own call
    recorders = {layer: _Recorder(latest, len(block.ends)) for layer, block in blocks.items()}

    def note_tokens(_: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        ids = keywords.get("input_ids", arguments[0] if arguments else None)
        latest.clear()
        if isinstance(ids, Tensor) and not ids.is_floating_point():
            latest["input_ids"] = _kept(ids).flatten()

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(note_tokens, with_kwargs=True))
        for layer, block in blocks.items():
            recorder = recorders[layer]
            hooks.enter_context(block.start.register_forward_pre_hook(recorder.enter, with_kwargs=True))
            hooks.enter_context(block.experts.register_forward_pre_hook(recorder.note_routing, with_kwargs=True))
            for end in block.ends:
                hooks.enter_context(end.register_forward_hook(recorder.leave))
        try:
            yield
        finally:  # a model that fails on its own NaN is the one to look at
            files = {path / f"layer_{layer}.safetensors": each for layer, each in recorders.items() if each.calls}
            for file, recorder in files.items():
                _write(file, recorder.joined())
            for stale in earlier - files.keys() if files else ():
                stale.unlink(missing_ok=True)
    if not files:
        raise LabkitError(
            "no MoE block ran inside labkit.dump: call the model there, without CUDA graphs or torch.compile, "
            "which pass hooks by"
        )


class _Block(NamedTuple):
    start: Module  # whose input is x
    experts: Module  # whose arguments may hold the routing
    ends: Sequence[Module]  # whose outputs add up to the block's


class _Recorder:
    def __init__(self, latest: Mapping[str, Tensor], ends: int) -> None:
        self.calls: list[dict[str, Tensor]] = []
        self._latest, self._ends = latest, ends
        self._outputs: list[Tensor] = []
        self._call: dict[str, Tensor] = {}  # empty unless one is being recorded

    def enter(self, _: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._call, self._outputs = {}, []
        x = next((each for each in _tensors([arguments, keywords]) if each.is_floating_point()), None)
        if x is None or not x.numel() or sum(len(call["x"]) for call in self.calls) >= _ENOUGH_TOKENS:
            return
        rows = _kept(x).reshape(-1, x.shape[-1])
        self._call = {"x": rows, **{name: ids for name, ids in self._latest.items() if len(ids) == len(rows)}}

    def note_routing(self, _: Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Engines differ in the order of the experts' arguments, so the routing is told by its shapes."""
        if not self._call:
            return
        rows = [each for each in _tensors([arguments, keywords]) if each.shape[:-1] == (len(self._call["x"]),)][1:]
        for ids in (each for each in rows if not each.is_floating_point()):
            for weights in (each for each in rows if each.is_floating_point() and each.shape == ids.shape):
                self._call |= {"topk_weights": _kept(weights), "topk_ids": _kept(ids)}
                return

    def leave(self, _: Module, __: object, result: object) -> None:
        call, output = self._call, next(_tensors(result), None)
        if call and output is not None and output.numel() == call["x"].numel():
            self._outputs.append(_kept(output).reshape(call["x"].shape))
            if len(self._outputs) == self._ends:
                self.calls.append(call | {"output": sum(self._outputs[1:], self._outputs[0])})
                self._call = {}

    def joined(self) -> dict[str, Tensor]:
        names = set.intersection(*map(set, self.calls))
        return {name: torch.cat([call[name] for call in self.calls]).contiguous() for name in names}


def _kept(tensor: Tensor) -> Tensor:
    """A copy, since engines write a block's output over its input."""
    return tensor.detach().to("cpu", copy=True)


def _tensors(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _find_blocks(model: Module) -> dict[int, _Block]:
    """The outermost modules that hold `experts` or are named for an MoE, by their layers' numbers."""
    found: dict[int, tuple[str, Module]] = {}
    inside: set[Module] = set()
    for name, module in model.named_modules():
        if module in inside or not _looks_like_a_block(module) or _holds_more_than_a_block(module):
            continue
        inside.update(module.modules())
        if _ATTENTION.search(name.rpartition(".")[2]):  # JetMoE's attention has experts too
            continue
        layer = _number_of(name, model, len(found))
        if layer in found:
            raise LabkitError(f"{found[layer][0]} and {name} are both layer {layer}: give the part that holds one")
        found[layer] = name, module
    if not found:
        raise LabkitError(f"{type(model).__name__} has no MoE block: expected a module that holds `experts`")
    return {
        layer: _block_of(each, model.get_submodule(name.rpartition(".")[0])) for layer, (name, each) in found.items()
    }


def _looks_like_a_block(module: Module) -> bool:
    return hasattr(module, "experts") or bool(_BLOCK_CLASS.search(type(module).__name__))


def _holds_more_than_a_block(module: Module) -> bool:
    """A decoder layer has attention, and a model that is named for its MoE has numbered blocks."""
    return any(
        _ATTENTION.search(name) or (_looks_like_a_block(part) and _NUMBERED_OUTSIDE_EXPERTS.match(name))
        for name, part in module.named_modules()
    )


def _number_of(name: str, model: Module, count: int) -> int:
    """The last number in its path. One decoder layer, or a slice of them, has lost that, but its attention knows it."""
    numbers = [int(part) for part in name.split(".") if part.isdecimal()]
    if not numbers or name.partition(".")[0].isdecimal():
        parent = model.get_submodule(name.rpartition(".")[0])
        known = {index for each in parent.modules() if isinstance(index := getattr(each, "layer_idx", None), int)}
        if len(known) == 1:
            return known.pop()
    return numbers[-1] if numbers else count


def _block_of(module: Module, parent: Module) -> _Block:
    """In two families the decoder layer itself adds the shared expert, which is a part of labkit's layer."""
    experts, beside = dict(module.named_children()).get("experts", module), dict(parent.named_children())
    if "post_feedforward_layernorm_2" in beside:  # Gemma's two branches each lie between their own norms
        ends = [beside[f"post_feedforward_layernorm_{branch}"] for branch in (1, 2)]
        return _Block(beside["pre_feedforward_layernorm"], experts, ends)
    return _Block(module, experts, [module, beside["shared_mlp"]] if "shared_mlp" in beside else [module])  # Granite


def _folders(root: Path) -> list[Path]:
    """This process's own, and for the first rank those of an earlier run with other ranks, which would be added in."""
    in_use, rank = [root], 0
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        in_use = [root / f"rank_{each}" for each in range(torch.distributed.get_world_size())]
        rank = torch.distributed.get_rank()
    abandoned = {root, *root.glob("rank_*")}.difference(in_use) if rank == 0 else ()
    return [in_use[rank], *abandoned]


def _earlier_dump(folder: Path) -> set[Path]:
    files = set(folder.glob("layer_*.safetensors"))
    for file in files:
        try:
            with safe_open(file, "pt") as opened:
                is_ours = _HEADER in (opened.metadata() or {})
        except (SafetensorError, OSError):
            is_ours = False
        if not is_ours:
            raise LabkitError(f"{file} was not written by labkit.dump, and is not replaced: choose another folder")
    return files


def _write(file: Path, tensors: dict[str, Tensor]) -> None:
    try:
        with replacing(file) as draft:
            save_file(tensors, draft, {_HEADER: "1"})
    except (SafetensorError, OSError) as error:
        raise LabkitError(f"cannot write {file}: {error}") from None
