"""`check_kernel`: run every case, judge each, and then either time the kernel or leave a replay."""

import os
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from torch import Tensor

from ..arguments import checks_keywords
from ..bench.recording import installed_versions
from ..bench.timing import time
from ..checkpoints.loading import Location, read_path
from ..errors import LabkitError
from ..formats.checks import dtype_name, is_number, read_flag, read_floats
from ..formats.plain import DTYPES
from ..layer import MoELayer
from ..records import Timing
from ..spec import NORMS_AND_PROJECTIONS
from .cases import AFTER_ANOTHER, LONG_BATCH, UNWRITTEN, Case, changing_inputs, hard_cases, invariant_cases
from .diagnose import judge_trial
from .isolation import TIMED_INPUTS, Caller, Calls, Outcome, calling
from .results import CaseResult, Diagnosis, KernelCheck
from .trial import Saved, Trial, read_layer, read_saved, read_stages, read_trial, write_replay

_GIVEN = "your inputs"
_REPEATED = "repeated calls"
_TELLING_TOKENS = 16


@checks_keywords
def check_kernel(
    fn: Callable[..., Tensor] | Location,
    layer: MoELayer,
    *,
    isolate: bool = False,
    timeout: float = 60,
    inputs: Tensor | Location | None = None,
    replays: Location | bool | None = True,
) -> KernelCheck:
    """Hold `fn(x, w1, w2, topk_weights, topk_ids)` to the layer's routed experts, on hard cases and invariants.

    w1 is [E, 2I, H] with the gate rows first, a (gate, up) pair if the weights are quantized, or up if there is no
    gate. `fn` applies the layer's options, such as `swiglu_limit`, itself. With `isolate` it runs in another process,
    so that a crash, or a call longer than `timeout` seconds, costs one case. `inputs` adds a case and sets the dtype of
    all: x, or a safetensors file such as a replay. A failure leaves a replay in a new temporary folder; `replays` names
    another folder, or is None for no file.

    In place of `fn`, give a safetensors file with an engine's `x` and `output` to have that judged.
    """
    layer = read_layer(layer)
    if isinstance(fn, str | os.PathLike):
        if inputs is not None:
            raise LabkitError("inputs were given with a file of outputs, which brings its own: give a function")
        return _check_saved(read_saved("fn", fn, layer), layer)
    if not callable(fn):
        raise LabkitError(f"fn is a {type(fn).__name__}: expected a function, or the path of a safetensors file")
    if not is_number(timeout) or not timeout > 0:
        raise LabkitError(f"timeout is {timeout!r}: expected a positive number of seconds")
    folder = None if replays is None or isinstance(replays, bool) else read_path("replays", replays)
    layer = _routed_alone(layer)
    cases = _cases(layer, inputs)
    typical = next(case for case in cases if case.name == "typical")
    variants = invariant_cases(typical)
    calls = Calls.of(fn, layer, cases + variants)
    with calling(calls, timeout if read_flag("isolate", isolate) else None) as caller:
        runs: dict[str, tuple[Case, Outcome]] = {}
        for index, case in enumerate(cases):
            # In the interpreter the long batch would take minutes.
            if case.name != LONG_BATCH or not any(outcome.interpreted for _, outcome in runs.values()):
                runs[case.name] = case, caller.run(index)
        results = {name: _judge(layer, *run) for name, run in runs.items()}
        usual = runs[typical.name][1].output
        invariants = {}
        for index, case in enumerate(variants, len(cases)):
            # A wrong kernel would only fail them all. But writing to its weights may be what made it wrong.
            if usual is not None and (all(results.values()) or case.name == UNWRITTEN):
                runs[case.name] = case, (outcome := caller.run(index))
                is_typical = case.ids is typical.ids and case.weights is typical.weights
                same = is_typical and outcome.output is not None and torch.equal(outcome.output, usual)
                if all(results.values()) or outcome.output is None:
                    invariants[case.name] = results[typical.name] if same else _judge(layer, case, outcome)
        case, outcome = max(runs.values(), key=lambda run: len(run[1].written))
        if outcome.written:
            runs[UNWRITTEN] = case, outcome
            problem = f"it wrote to {' and '.join(outcome.written)} ({case.name}), which the caller may still need"
            invariants[UNWRITTEN] = CaseResult("wrong", len(case.x), problem=problem)
        interpreted = any(outcome.interpreted for _, outcome in runs.values())
        timing = None
        if all(results.values()) and all(invariants.values()):
            timing, later = _time_and_run_again(caller, cases[0], interpreted)
            for case, outcome in later:
                if _REPEATED not in results and not (result := _judge(layer, case, outcome)):
                    runs[_REPEATED], results[_REPEATED] = (case, outcome), result
    right = {name: runs[name][1].output for name, result in (results | invariants).items() if result}
    results, invariants = (_with_stale_outputs(each, runs, right) for each in (results, invariants))
    everything = results | {name: result for name, result in invariants.items() if result.status != "refused"}
    telling = _most_telling(everything)
    check = KernelCheck(
        results,
        _with_proof_of_all(everything[telling].diagnosis, everything.values()),
        invariants=invariants,
        _subject=getattr(fn, "__name__", "<lambda>").replace("<lambda>", "The kernel"),
        _diagnosed=telling,
        _setting=_describe_setting(layer, cases[0].x.dtype, interpreted),
        _interpreted=interpreted,
    )
    if not check.passed:
        check = replace(check, _latency="Not timed: it is not right.")
        return _with_replay(check, folder, layer, *runs[telling]) if replays else check
    if timing is None:
        return replace(check, _latency="Not timed: it ran in Triton's interpreter.")
    return _beside_ours(check, timing, layer, cases[0])


def _routed_alone(layer: MoELayer) -> MoELayer:
    """The layer whose output is `layer.routed`'s."""
    extras = {name: tensor for name, tensor in layer.extras.items() if name != "final_norm"}
    return layer.replace(shared_expert=None, extras=extras)


def _cases(layer: MoELayer, inputs: Tensor | Location | None) -> list[Case]:
    if inputs is None:
        return hard_cases(layer, DTYPES.get(layer._formats[0], torch.bfloat16))
    x: Any = inputs
    input_ids = routing = None
    if isinstance(inputs, str | os.PathLike):
        saved = read_saved("inputs", inputs, layer)
        x, input_ids, routing = saved.need("x"), saved.get("input_ids"), saved.routing
    x = read_floats("inputs", x)
    if layer._router().hash_table is not None and input_ids is None and routing is None:
        raise LabkitError("inputs: this layer picks its experts by token id: give a file that holds x and input_ids")
    trial = read_trial(layer, x, x, input_ids, routing)
    weights, ids = trial.routing or layer.reference.route(trial.x, trial.input_ids)
    ids = ids.where(ids < layer.num_experts, -1)  # a zero expert is no work for a kernel
    return [Case(_GIVEN, trial.x, weights.contiguous(), ids.contiguous()), *hard_cases(layer, x.dtype)]


def _judge(layer: MoELayer, case: Case, outcome: Outcome) -> CaseResult:
    if outcome.output is None:
        return CaseResult(outcome.status, len(case.x), problem=outcome.problem)
    trial = read_trial(layer, case.x, outcome.output, None, (case.weights, case.ids))
    return _result_of(replace(trial, has_router=False), None)


def _result_of(trial: Trial, stages: dict[str, Tensor] | None) -> CaseResult:
    diagnosis = judge_trial(trial, stages)
    return CaseResult("right" if diagnosis else "wrong" if diagnosis.fault else "doubtful", len(trial.x), diagnosis)


def _with_stale_outputs(
    results: dict[str, CaseResult], runs: dict[str, tuple[Case, Outcome]], right: dict[str, Tensor | None]
) -> dict[str, CaseResult]:
    """A result that is kept from another call fits nothing in its own, so only the calls together can explain it."""

    def explained(name: str, result: CaseResult) -> CaseResult:
        found, output = result.diagnosis, runs[name][1].output
        if found is None or output is None or found.fault != "unknown" or found.step:
            return result
        if twins := [other for other, its in right.items() if its is not None and torch.equal(its, output)]:
            cause = f'it returns its output of the case "{twins[0]}" again: look for a cache'
        elif name in (_REPEATED, AFTER_ANOTHER):
            cause = "it is right at first and wrong in later calls: look for a cache, or state that a call leaves"
        else:
            return result
        return replace(result, diagnosis=replace(found, cause=cause, _facts={**found._facts, "check": ""}))

    return {name: explained(name, result) for name, result in results.items()}


def _most_telling(results: dict[str, CaseResult]) -> str:
    """A wrong output, else a crash; of a pass, the case that shows most.

    A few tokens fit many explanations, so the larger cases decide, by the fault or else the step that most of them fit.
    """
    found = {name: result.diagnosis for name, result in results.items() if result.diagnosis is not None}
    faults = Counter(fault for each in found.values() for fault in {each.fault, *each._rivals} - {None, "unknown"})
    steps = Counter(each.step for each in found.values() if each.step)
    if len(faults) > 1:  # a batch that is all tail loses every row, which says less
        del faults["all-zero"]

    def rank(name: str) -> tuple[int, ...]:
        result, diagnosis = results[name], found.get(name)
        if diagnosis is None:
            return (1,)
        if result:
            return 0, len(diagnosis.caught)
        return 2, result.tokens >= _TELLING_TOKENS, faults[diagnosis.fault], steps[diagnosis.step or ""]

    return max(results, key=rank)


def _with_proof_of_all(diagnosis: Diagnosis | None, results: Collection[CaseResult]) -> Diagnosis | None:
    """A kernel that passes is cleared of each fault that any of the cases would have shown."""
    if diagnosis is None or not all(results):
        return diagnosis
    caught = {fault for result in results if result.diagnosis is not None for fault in result.diagnosis.caught}
    return replace(diagnosis, caught=tuple(sorted(caught)), missed=tuple(sorted(set(diagnosis.missed) - caught)))


def _time_and_run_again(
    caller: Caller, case: Case, interpreted: bool
) -> tuple[Timing | None, list[tuple[Case, Outcome]]]:
    """A kernel that keeps state can be right at first and wrong in the calls that are timed, or after them."""
    if interpreted:
        return None, [(case, caller.run(0))]
    timed = caller.time(0)
    if timed.timing is None:
        return None, [(case, timed)]
    inputs = changing_inputs(case.x, case.weights, case.ids, TIMED_INPUTS)[timed.timed_call]
    return timed.timing, [(Case(_REPEATED, *inputs), timed), (case, caller.run(0))]


def _beside_ours(check: KernelCheck, timing: Timing, layer: MoELayer, case: Case) -> KernelCheck:
    graph = timing.method == "cuda-graph"
    ours = time(lambda: layer.routed(case.x, case.weights, case.ids), device=layer.device, graph=graph)
    return replace(check, timing=timing, our_timing=ours, _latency=f"For {len(case.x):,} tokens.")


def _with_replay(check: KernelCheck, folder: Path | None, layer: MoELayer, case: Case, outcome: Outcome) -> KernelCheck:
    try:
        folder = folder or Path(mkdtemp(prefix="labkit-replay-"))
        return replace(
            check, replay=write_replay(folder, layer, case, outcome.output, outcome.status or f"{check.fault}")
        )
    except OSError as error:  # the verdict is worth more than the file
        return replace(check, _unsaved=f"Not written: {error.strerror}.")


def _check_saved(saved: Saved, layer: MoELayer) -> KernelCheck:
    if saved.is_replay:
        layer = _routed_alone(layer)
        if saved.get("output") is None:
            raise LabkitError(f"{saved.path} is the replay of a call that gave no output: pass it as inputs=, with fn")
    x = saved.need("x")
    trial = read_trial(layer, x, saved.need("output"), saved.get("input_ids"), saved.routing)
    stages = read_stages(saved.stages, trial, x.numel() // layer.hidden_size)
    result = _result_of(replace(trial, has_router=not saved.is_replay), stages)
    setting = _describe_setting(layer, trial.dtype, False)
    reading = saved.describe()
    if result.diagnosis is not None and result.diagnosis.fault == "shared-expert-missing":
        reading += " If it was saved before the shared expert is added, give layer.replace(shared_expert=None)."
    return KernelCheck({"saved": result}, result.diagnosis, _subject=saved.path.name, _file=reading, _setting=setting)


def _describe_setting(layer: MoELayer, dtype: torch.dtype, interpreted: bool) -> str:
    rounding = layer._experts().up.act_quant.format
    words = [repr(layer), f"x in {dtype_name(dtype)}", f"activations={rounding}", f"swiglu_limit={layer.swiglu_limit}"]
    if layer._biases:
        words.append("with biases, which a kernel has to add itself")
    if layer.spec.act_fn != "swiglu":
        words.append(f"{layer.spec.act_fn}'s activation")
    if around := [name for name in NORMS_AND_PROJECTIONS if name in layer.extras and name != "router_norm"]:
        words.append(f"with {' and '.join(around)}, which a kernel has to apply itself")
    if layer.spec.weight_on_input:
        words.append("the routing weight on the experts' inputs")
    if layer.device.type == "cuda":
        words.append(torch.cuda.get_device_name(layer.device))
    if interpreted:
        words.append("Triton's interpreter")
    return ", ".join([*words, *map(" ".join, installed_versions().items())])
