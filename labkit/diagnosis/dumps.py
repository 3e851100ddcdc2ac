"""Dumps of an engine's MoE blocks. `labkit.dump` writes one, and `labkit diagnose` judges it.

Each layer is judged on its own input, so that no error piles up.
"""

import json
import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import Module

from ..analysis import compare
from ..checkpoints import describe_layer, load_moe
from ..checkpoints.loading import Location, read_path
from ..display import named
from ..errors import LabkitError, printable
from ..files import make_folder, replacing
from ..formats.checks import read_floats
from ..formats.tensor import pick_device
from ..layer import MoELayer, Routing
from .checkup import read_layers
from .diagnose import MOST_FROM_ROUNDING, judge_trial
from .judge import Judge
from .results import Card, Diagnosis, percent
from .trial import Trial, read_saved, read_trial

_JSON_FORMAT = 1
_LAYER_FILE = re.compile(r"layer_([0-9]{1,6})\.safetensors")
_SGLANG_KEY = re.compile(r"(?:.*\.)?layers\.([0-9]{1,6})\.(.+)")
_SGLANG_BLOCK = r"(?:mlp|block_sparse_moe|feed_forward|moe)"
_MOST_TOKENS = 2048  # after which no further pass is read
_MOST_BETWEEN_REPLICAS = 0.05  # in the median row
_ANOTHER_MODEL = (
    "No layer comes near its output. Is this the checkpoint that ran? Blocks that were dumped apart from their model "
    "are numbered from 0: give each file its layer's number."
)
_ROUTED_ALONE = "only the routed experts are judged. What the engine applies after them is not in their output."
_NOT_THE_WHOLE_BLOCK = {
    "partial-sum": "Dump every rank: their outputs are then added.",
    "shared-expert-missing": "If the engine adds the shared expert later, dump the block around both.",
}


class _Dumped(NamedTuple):
    """One layer's tensors, each with a row for each token."""

    x: Tensor
    output: Tensor
    input_ids: Tensor | None = None
    routing: Routing | None = None
    noise: Tensor | None = None  # [T]: the L2 of what reading the output from the dump has added to it
    routed_only: bool = False
    note: str = ""


@dataclass(frozen=True, repr=False)
class DumpDiagnosis:
    layers: Mapping[int, Diagnosis]
    tokens: Mapping[int, int]
    notes: Sequence[str]

    @property
    def first_bad_layer(self) -> int | None:
        return next((layer for layer, found in self.layers.items() if not found), None)

    def __bool__(self) -> bool:
        return self.first_bad_layer is None

    def to_json(self) -> str:
        layers = [
            {
                "layer": layer,
                "fault": found.fault,
                "step": found.step,
                "verdict": found._headline,
                "tokens": self.tokens[layer],
                "median_row": found.error.median_row if found.error.median_row < torch.inf else None,
            }
            for layer, found in self.layers.items()
        ]
        document = {"format": _JSON_FORMAT, "first_bad_layer": self.first_bad_layer, "layers": layers}
        return json.dumps(document | {"notes": list(self.notes)}, indent=2)

    def __repr__(self) -> str:
        grid = [("layer", "tokens", "median row", "result", "step")]
        for layer, found in self.layers.items():
            result = found.fault or ("right" if found else "doubtful")
            grid.append(
                (str(layer), f"{self.tokens[layer]:,}", percent(found.error.median_row), result, found.step or "")
            )
        notes = [("note", note) for note in self.notes]
        if (first := self.first_bad_layer) is None:
            headline = f"Right: {named('layer', list(self.layers))}, each on its own input."
            if unseen := sorted({fault for found in self.layers.values() for fault in found.missed}):
                notes.append(("cannot show", f"{', '.join(unseen)}, in some layer. A longer text may."))
            notes.append(("not judged", "Attention, norms, dense layers and sampling."))
            return Card(headline, "good", notes, grid).text()
        card = self.layers[first]._card()
        if advice := _NOT_THE_WHOLE_BLOCK.get(self.layers[first].fault or ""):
            notes.append(("note", advice))
        lead = replace(card, headline=f"Layer {first} is the first bad one. {card.headline}")
        bad = [layer for layer, found in self.layers.items() if not found]
        return (
            f"{lead.text()}\n\n{Card(f'{len(bad)} of {len(self.layers)} layers are bad.', 'bad', notes, grid).text()}"
        )


def diagnose_dump(
    model: Location, dump: Location, *, layers: str | None = None, activations: str | None = None, device: str = "auto"
) -> DumpDiagnosis:
    path, asked = read_path("dump", dump), read_layers(layers)
    target = pick_device(device)
    readers = {index: each for index, each in _find_layers(path).items() if asked is None or index in asked}
    if not readers:
        raise LabkitError(f"{path} has none of the layers {layers}")
    verdicts, tokens = {}, {}
    notes: dict[str, list[int]] = defaultdict(list)
    for index, ranks in sorted(readers.items()):
        layer = load_moe(model, index, device=target, activations=activations)
        try:
            dumped = _join_ranks([read() for read in ranks])
            tokens[index] = len(dumped.x)
            if tokens[index] and not read_floats("x", dumped.x).isfinite().all(1).any():
                notes["not judged, since every token is NaN or infinite before the block."].append(index)
                continue
            verdicts[index], note = _judge(layer, dumped, any_rounding=activations is None)
        except LabkitError as error:
            raise LabkitError(f"layer {index} of {path}: {error}") from None
        for each in filter(None, (dumped.note, note)):
            notes[each].append(index)
    for index in describe_layer(model, min(readers), device=target).moe_layers:
        if index not in readers and (asked is None or index in asked):
            notes["not in the dump, so not judged."].append(index)
    sentences = [f"{named('Layer', indices)}: {note}" for note, indices in notes.items()]
    if all(each.step is None and each.fault == "unknown" and _is_gross(each) for each in verdicts.values()):
        sentences.append(_ANOTHER_MODEL)
    if all(verdicts.values()) and len(verdicts) < len(readers):
        first = min(readers.keys() - verdicts.keys())
        raise LabkitError(f"every token enters layer {first} as NaN or infinity, and no earlier MoE block made it so")
    return DumpDiagnosis(verdicts, tokens, sentences)


def _is_gross(found: Diagnosis) -> bool:
    return found.error.median_row > MOST_FROM_ROUNDING


def _judge(layer: MoELayer, dumped: _Dumped, any_rounding: bool) -> tuple[Diagnosis, str]:
    """Under the reading that comes nearest. Engines may fuse the shared expert, or run a W4A4 file weight-only.

    The output is judged without the dumped routing, whose weights may lack a scaling that the engine applies later.
    """
    needs_routing = "hash_table" in layer.extras and dumped.input_ids is None
    readings = [(layer, "")]
    if dumped.routed_only and layer.shared_expert is not None:
        readings.insert(0, (layer.replace(shared_expert=None), _ROUTED_ALONE))

    def trial_of(layer: MoELayer) -> Trial:
        trial = read_trial(layer, dumped.x, dumped.output, dumped.input_ids, dumped.routing if needs_routing else None)
        return trial if dumped.noise is None else replace(trial, noise=dumped.noise.to(layer.device)[trial.numbers])

    if any_rounding and trial_of(layer).rounds_activations:
        weight_only = "judged as weight-only, though the checkpoint asks for quantized activations."
        readings += [(each.with_activations("none"), f"{note} {weight_only}".strip()) for each, note in readings]
    trials = [(trial_of(each), note) for each, note in readings]
    if len(trials) > 1:
        trials.sort(key=lambda each: Judge(each[0]).correct.comparison.median_row)
    results = []
    for trial, note in trials:
        results.append((judge_trial(trial), note))
        if results[-1][0].fault != "unknown":
            return results[-1]
    return results[0]


def _join_ranks(ranks: Sequence[_Dumped]) -> _Dumped:
    """Ranks with one input and different outputs hold partial sums. Those with other inputs hold other tokens."""
    groups: list[list[_Dumped]] = []
    for rank in ranks:
        group = next((each for each in groups if _same(each[0].x, rank.x)), None)
        if group is None:
            groups.append([rank])
        else:
            group.append(rank)
    for group in groups:
        first = group[0].output
        if any(each.output.shape != first.shape for each in group):
            raise LabkitError(f"its ranks have one input, but outputs of {[list(each.output.shape) for each in group]}")
        if all(_same(first, each.output) for each in group):
            continue
        if all(_are_replicas(first, each.output) for each in group):
            group[0] = _joined(group)
        else:
            total = torch.stack([each.output.float() for each in group]).sum(0).to(group[0].output.dtype)
            note = f"the outputs of {len(group)} ranks were added, as their all-reduce would. {group[0].note}"
            group[0] = group[0]._replace(output=total, note=note.strip())
    return _joined([group[0] for group in groups])


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one.float().nan_to_num(), other.float().nan_to_num())


def _are_replicas(one: Tensor, other: Tensor) -> bool:
    """Each has the whole result, rounded in its own way. The median alone would not do: a rank may have few rows."""
    error = compare(other, one)
    return error.median_row <= _MOST_BETWEEN_REPLICAS and error.rel_l2 <= MOST_FROM_ROUNDING


def _joined(parts: Sequence[_Dumped]) -> _Dumped:
    def join(values: Sequence[Any]) -> Any:
        if any(each is None for each in values):
            return None
        if isinstance(values[0], tuple):
            return tuple(map(join, zip(*values, strict=True)))
        if not isinstance(values[0], Tensor):
            return values[0]
        if len({each.shape[1:] for each in values}) > 1:
            raise LabkitError(f"its parts have the shapes {[list(each.shape) for each in values]}: expected one width")
        return torch.cat(list(values))

    return _Dumped(*join(parts))


def _find_layers(path: Path) -> dict[int, list[Callable[[], _Dumped]]]:
    """For each layer, a reader for each rank."""
    if not path.exists():
        raise LabkitError(f"{path} does not exist: expected the folder of a dump")
    ranks = [path] if path.is_file() else [path, *sorted(path.glob("rank_*")), *sorted(path.glob("TP*_Rank*_pid*"))]
    names = [rank.name.partition("_pid")[0] for rank in ranks[1:]]
    if len(set(names)) < len(names):
        raise LabkitError(f"{path} holds the dumps of several runs of SGLang: keep one run's folders in it")
    found: dict[int, list[Callable[[], _Dumped]]] = defaultdict(list)
    for rank in ranks:
        files = [rank] if rank.is_file() else sorted(rank.iterdir())
        for file in files:
            if match := _LAYER_FILE.fullmatch(file.name):
                found[int(match[1])].append(partial(_read_layer_file, file))
        passes: dict[int, list[_Dumped]] = defaultdict(list)
        for file in files:
            if re.fullmatch(r"Pass[0-9]+\.pt", file.name):
                for index, dumped in _read_sglang_pass(file):
                    passes[index].append(dumped)
                if any(sum(len(each.x) for each in parts) >= _MOST_TOKENS for parts in passes.values()):
                    break
        for index, parts in passes.items():
            found[index].append(partial(_joined, parts))
    if not found:
        sglang = "SGLang's Pass<n>.pt with an MoE block (and, if that is unquantized, the layer after it)"
        raise LabkitError(f"{path} holds no dump: expected layer_<n>.safetensors from labkit.dump, or {sglang}")
    return found


def _read_layer_file(file: Path) -> _Dumped:
    saved = read_saved("dump", file)
    x, output, input_ids = _rows(saved.need("x")), _rows(saved.need("output")), saved.get("input_ids")
    routing = None if saved.routing is None else (_rows(saved.routing[0]), _rows(saved.routing[1]))
    return _Dumped(x, output, None if input_ids is None else input_ids.flatten(), routing)


def _rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def _read_sglang_pass(file: Path) -> Iterator[tuple[int, _Dumped]]:
    """SGLang saves the output of each module that has no children, by its path. A norm gives [normed, residual].

    Unquantized experts have a child, so they are not saved. The block's output is then what the residual gains.
    """
    try:
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        raise LabkitError(f"{file} cannot be read as tensors alone ({type(error).__name__})") from None
    if not isinstance(saved, dict):
        raise LabkitError(f"{file} holds a {type(saved).__name__}: expected tensors by their modules' names")
    layers: dict[int, dict[str, list[Tensor]]] = defaultdict(dict)
    others: dict[str, list[Tensor]] = {}
    for key, value in saved.items():
        tensors = [each for each in (value if isinstance(value, list | tuple) else [value]) if isinstance(each, Tensor)]
        if match := _SGLANG_KEY.fullmatch(str(key)):
            layers[int(match[1])][re.sub(rf"^{_SGLANG_BLOCK}\.", "mlp.", match[2])] = tensors
        else:
            others[str(key).rpartition(".")[2]] = tensors
    for index, modules in layers.items():
        if not modules.keys() & {"mlp.experts", "mlp.topk", "mlp.gate", "mlp.router"}:
            continue
        if not (before := modules.get("post_attention_layernorm")):
            reason = "which a norm fused with the all-reduce leaves out"
            raise LabkitError(f"{printable(str(file))} lacks layer {index}'s post_attention_layernorm, {reason}")
        x = _rows(before[0])
        input_ids = next((each.flatten() for each in others.get("input_ids", []) if each.numel() == len(x)), None)
        topk = modules.get("mlp.topk", [])
        dumped = partial(_Dumped, x, input_ids=input_ids, routing=(topk[0], topk[1]) if len(topk) > 1 else None)
        after = layers.get(index + 1, {}).get("input_layernorm", [])
        if modules.get("mlp.experts"):
            yield index, dumped(_rows(modules["mlp.experts"][0]), routed_only=True)
        elif len(before) == len(after) == 2 and before[1].shape == after[1].shape:
            gained = _rows(after[1].float() - before[1].float())
            noise = _rows(after[1]).float().norm(dim=1) * torch.finfo(after[1].dtype).eps / 4  # RMS of a rounding
            note = "the output was read off the residual stream, so the limits allow for its rounding."
            yield index, dumped(gained, noise=noise, note=note)


# Writing a dump: what each MoE block of a running torch model takes and gives.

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
