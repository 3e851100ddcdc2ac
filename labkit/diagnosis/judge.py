"""The reference, run with many mistakes at once, and how well each replay fits an output.

A replay is [S, R, H]: for each of S dtypes of the intermediates, a row for each of the R routings that rounding allows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..analysis import Comparison, Limits, compare, limits_of_gemm, share_used
from ..arguments import Experts, Projection, as_rows
from ..formats.act_quant import ActQuant
from ..formats.encoding import Encoding, runs_of_experts
from ..formats.fp8 import Fp8
from ..formats.nvfp4 import Nvfp4
from ..formats.plain import Plain
from ..layer import MoELayer
from ..reference import activate, add_rms_norm, add_zero_experts, expert_norm, product
from ..spec import MoESpec
from .trial import Trial, correct_routings

# With quantized activations, a kernel that keeps some intermediates in 16 bits and not others flips other codes than
# any replay does. It lands about as far away as the replays are from each other.
_ALLOWANCE_WHEN_ROUNDED = 1.5  # times the limit for the whole output
_SPREADS_IN_THE_MEDIAN = 2

# A row other than the reference's own must be clearly nearer, or chance alone would report it.
_HANDICAP = 1.03
_HANDICAP_OF_A_FLIP = 1.2

_ACTIVATED_AT_ONCE = 2**20  # values. Below that a GPU waits for launches, of which quantizing to NVFP4 takes about 50


class Claim(NamedTuple):
    fault: str
    words: str
    step: str | None
    part: str = "routed"  # or "shared", or "both"
    fitted: int = 0  # how many numbers were read off the output, a rarer form counting as one: the fewer, the simpler
    factor: float | None = None
    tokens: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()


Suspect = tuple[Claim, Tensor]  # with its replay


class Fit(NamedTuple):
    style: Tensor  # [T]: each token's place in `intermediates`
    row: Tensor  # [T]: its routing
    want: Tensor  # [T, H]
    comparison: Comparison
    used: float  # of what rounding allows: above 1 it does not fit


class Judge:
    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.routings = routings = correct_routings(trial)
        layer, x, token = trial.layer, trial.x, routings.token
        # The shared expert may be in a coarser format than the routed ones, or in a finer one.
        self.finest, self.strict = _limits(trial, "triton")
        rounded = trial.rounds_activations
        # Unless their product is quantized, 16-bit intermediates are just a little more noise.
        self.intermediates = list(dict.fromkeys([torch.float32, torch.bfloat16, trial.dtype][: 3 if rounded else 1]))
        inputs = min(trial.operands, trial.first_outputs, key=lambda dtype: dtype.itemsize)  # if a norm makes them
        inputs = inputs if layer._wraps_experts else torch.float32
        arithmetic = Arithmetic(self.intermediates, trial.operands, trial.first_outputs, inputs)
        self.routed = Part(layer, x, token, routings.ids, routings.weights, arithmetic)
        self.shared = None
        self.right = self.routed.right
        if shared := layer.shared_expert:
            weights, ids = shared.reference.route(x)
            self.shared = Part(shared, x, token, ids[token], weights[token], arithmetic)
            self.right = self.right + self.shared.right
        self.reference = self.own_rows(self.right)
        self.limits = self._allowed_when_rounded() if rounded else _limits(trial, "torch")[1]
        if trial.noise is not None:
            self.finest, self.strict, self.limits = map(self._with_noise, (self.finest, self.strict, self.limits))
        self._output = trial.output[token]
        self._size = self._output.abs().amax(1, keepdim=True)
        self._size = self._size.where(self._size > 0, self.reference.abs().amax(1, keepdim=True)[token] + 1e-30)

    @property
    def is_linear(self) -> bool:
        """Whether the output is a weighted sum of what down gives, as the fits need."""
        layer = self.trial.layer
        return not (layer._wraps_experts or "expert_norm" in layer.extras or layer.spec.zero_experts)

    @cached_property
    def correct(self) -> Fit:
        return self.fit(self.right)

    def sum(self, weights: Tensor) -> Tensor:
        """The replay with other routing weights [R, k]."""
        return self.routed.total(weights) + (0.0 if self.shared is None else self.shared.right)

    def own_rows(self, replay: Tensor) -> Tensor:
        """[T, H]: in float32 throughout, and on the reference's own routing."""
        return self._finished(replay[0, : len(self.trial.x)])

    def fit(self, replay: Tensor) -> Fit:
        style, row = self.nearest(replay)
        want = self._finished(replay[style, row])
        comparison = compare(self.trial.output, want)
        return Fit(style, row, want, comparison, share_used(comparison, self.limits))

    def nearest(self, replay: Tensor) -> tuple[Tensor, Tensor]:
        """For each token, the style and the row of the replay that come closest to the output."""
        routings = self.routings
        distances = self.distances(replay)
        distances[1:] *= _HANDICAP
        distance, style = distances.min(0)
        distance = distance * _HANDICAP**routings.narrow * _HANDICAP_OF_A_FLIP**routings.flipped
        count = len(distance)
        is_least = distance == self.least_by_token(distance)[routings.token]
        row = self.least_by_token(torch.arange(count, device=distance.device).where(is_least, count))
        return style[row], row

    def distances(self, replay: Tensor) -> Tensor:
        """[S, R], relative to the output. Dividing first keeps the squares of a wildly wrong one finite."""
        miss, size = (self._finished(replay) - self._output) / self._size, (self._output / self._size).norm(dim=1)
        return (miss.norm(dim=2) / size.clamp(min=1)).nan_to_num(nan=torch.inf)

    def least_by_token(self, values: Tensor) -> Tensor:
        """[R] to [T]."""
        return values[: len(self.trial.x)].scatter_reduce(0, self.routings.token, values, "amin")

    def visibility(self, output: Tensor) -> float:
        """The share of the limit that an output [T, H] would use: above 1 it would be caught."""
        return share_used(compare(output, self.reference), self.limits)

    def wrong_tokens(self, fit: Fit) -> Tensor:
        """A mask [T]. A flipped code of an activation moves a row, so beside a gross error more is excused."""
        errors, limits = fit.comparison.row_errors.float().to(fit.row.device), self.limits
        if limits.median_row is not None and errors.median() > limits.median_row:
            return errors > limits.median_row
        if limits.median_row is not None and (errors > limits.worst_row).any():
            return errors > 2 * limits.whole
        return ~(errors <= limits.whole)

    def experts_to_blame(self) -> tuple[int, ...]:
        """A few experts that no right token uses, and that between them reach all the wrong ones."""
        ids, wrong = self.routings.ids[self.correct.row], self.wrong_tokens(self.correct)
        if wrong.all():
            return ()
        cleared = set(ids[~wrong].flatten().tolist()) | {-1}
        unexplained = [set(row) - cleared for row in ids[wrong].tolist()]
        if not all(unexplained):
            return ()
        blamed = []
        while unexplained:
            blamed.append(Counter(chain.from_iterable(map(sorted, unexplained))).most_common(1)[0][0])
            unexplained = [row for row in unexplained if blamed[-1] not in row]
        # With an expert for each token, that would only say the same thing again.
        return tuple(sorted(blamed)) if 2 * len(blamed) <= int(wrong.sum()) else ()

    def _finished(self, rows: Tensor) -> Tensor:
        """A replay is the sum of the routed and the shared experts, before any norm on it."""
        return _normed(rows, self.trial.layer, "final_norm")

    def _with_noise(self, limits: Limits) -> Limits:
        assert self.trial.noise is not None
        sizes = self.reference.norm(dim=1)
        shares = (self.trial.noise / sizes).where(sizes > 0, 0.0)
        return replace(
            limits,
            whole=limits.whole + max((self.trial.noise.norm() / sizes.norm()).item(), shares.median().item()),
            median_row=limits.median_row and limits.median_row + shares.median().item(),
            worst_row=limits.worst_row + 2 * shares.max().item(),
        )

    def _allowed_when_rounded(self) -> Limits:
        strict = self.strict
        assert strict.median_row is not None
        spread = compare(self.own_rows(self.right[1:]), self.reference).median_row
        whole = _ALLOWANCE_WHEN_ROUNDED * strict.whole
        median = min(whole, max(strict.median_row, _SPREADS_IN_THE_MEDIAN * spread))
        return replace(strict, whole=whole, median_row=median)


def _normed(rows: Tensor, layer: MoELayer, name: str) -> Tensor:
    return add_rms_norm(as_rows(rows), None, layer.extras.get(name), layer.spec.norm_eps).view_as(rows)


def _limits(trial: Trial, backend: str) -> tuple[Limits, Limits]:
    """The tightest and the loosest among the layer's matrices."""
    parts = [part._experts() for part in (trial.layer, trial.layer.shared_expert) if part is not None]
    found = [limits_of_gemm(each, trial.dtype, backend) for experts in parts for each in experts.projections]
    return min(found, key=lambda limits: limits.whole), max(found, key=lambda limits: limits.whole)


Misreading = Callable[["Matrix"], Encoding | None]  # None where the format does not allow it


class Matrix:
    """A stack of one matrix, as a checkpoint stores it. It is dequantized once, and so is each misreading."""

    def __init__(self, stored: Encoding, home: tuple[Encoding, int] | None = None) -> None:
        self.stored = stored
        self.home = home  # the stack of all experts, and its place there
        self._misread: dict[Misreading, Matrix | None] = {}

    @cached_property
    def values(self) -> Tensor:
        return self.stored.dequantize()[0]

    @property
    def global_scale(self) -> Tensor | None:
        """The one scale over all its blocks, as [1]; or [N] where each row has its own."""
        if isinstance(self.stored, Nvfp4):
            return self.stored.global_scale.flatten()
        if isinstance(self.stored, Fp8) and self.stored.name == "fp8-tensor":
            return self.stored.scales.flatten()
        return None

    def misread(self, how: Misreading) -> "Matrix | None":
        if how not in self._misread:
            stored = how(self)
            self._misread[how] = None if stored is None else Matrix(stored)
        return self._misread[how]


class Linear(NamedTuple):
    """act_quant(tokens) @ matrix.T * factor + bias, kept within the bounds if it has any"""

    matrix: Matrix
    act_quant: ActQuant
    bias: Tensor | None
    factor: Tensor | None = None
    bounds: tuple[float, float] | tuple[()] = ()


class Expert(NamedTuple):
    gate: Linear | None
    up: Linear
    down: Linear
    spec: MoESpec
    place: int  # among the layer's experts
    function: Callable[[Tensor, Tensor], Tensor] | None = None  # of the clamped gate and up, in place of the spec's


def _linears(projection: Projection, places: range) -> Iterator[Linear]:
    """A layer's gate and up are stacks of their own, so each projection is a whole matrix."""
    run = projection.stack.select(slice(places.start, places.stop)).unpacked()
    for at, (place, values) in enumerate(zip(places, run.dequantize(), strict=True)):
        matrix = Matrix(run.select(slice(at, at + 1)), (projection.stack, place))
        matrix.values = values
        yield Linear(matrix, projection.act_quant, None if projection.bias is None else projection.bias[place].float())


class Mistake(NamedTuple):
    fault: str
    words: str
    step: str
    make: Callable[[Expert], Expert | None]  # None where this expert does not allow it
    typical: bool = False  # the form in which it is planted, to prove that a pass means something


class Arithmetic(NamedTuple):
    intermediates: Sequence[torch.dtype]  # each gives a replay of its own
    operands: torch.dtype
    first_outputs: torch.dtype
    inputs: torch.dtype


class Runner:
    """Runs experts, or variants of them, each on its `rows` of the inputs. No first GEMM is done twice."""

    def __init__(self, experts: Experts, inputs: Tensor, rows: Mapping[int, slice], arithmetic: Arithmetic) -> None:
        self._experts, self.rows = experts, rows
        self._intermediates, self._operands, self._first_outputs, _ = arithmetic
        self._quantized = cache(lambda act_quant: act_quant.apply(inputs))
        self._products: WeakKeyDictionary[Matrix, dict[ActQuant, Tensor]] = WeakKeyDictionary()

    def runs(self) -> Iterator[list[Expert]]:
        """The experts that have rows. Neighbours are dequantized together, a few at a time."""
        experts = self._experts
        for run in runs_of_experts(experts.up.stack):
            for is_used, group in groupby(range(experts.up.experts)[run], self.rows.__contains__):
                if is_used:
                    used = list(group)
                    places = range(used[0], used[-1] + 1)
                    linears = zip(*(_linears(each, places) for each in experts.projections), places, strict=True)
                    yield [
                        Expert(gate[0] if gate else None, up, down, experts.spec, at) for *gate, up, down, at in linears
                    ]

    def each(self) -> Iterator[Expert]:
        """One at a time, and let go at once: an expert holds all its misreadings."""
        for run in self.runs():
            while run:
                yield run.pop(0)

    def __call__(self, variants: Sequence[Expert]) -> list[Tensor]:
        """[S, n, H] for each. Those with the same activation share its ops, which work row by row."""
        batches: dict[object, list[int]] = defaultdict(list)
        values, results = 0, {}
        for at, expert in enumerate(variants):
            values += (self.rows[expert.place].stop - self.rows[expert.place].start) * self._experts.up.rows
            batches[values // _ACTIVATED_AT_ONCE, expert.spec, expert.function, expert.down.act_quant].append(at)
        for batch in batches.values():
            gates, ups = zip(*(self.gate_and_up(variants[at]) for at in batch), strict=True)
            first = variants[batch[0]]
            hidden = self._activate(first, torch.cat(gates) if first.gate else None, torch.cat(ups))
            for at, rows in zip(batch, quantized(first.down, hidden).split(list(map(len, ups)), 1), strict=True):
                results[at] = self.down(variants[at], rows)
        return [results[at] for at in range(len(variants))]

    def gate_and_up(self, expert: Expert) -> tuple[Tensor | None, Tensor]:
        return None if expert.gate is None else self._first(expert.gate, expert), self._first(expert.up, expert)

    def _activate(self, expert: Expert, gate: Tensor | None, up: Tensor) -> Tensor:
        if expert.function is None or gate is None:
            return torch.stack([activate(gate, up, expert.spec, dtype) for dtype in self._intermediates])
        gate, up = gate.clamp(max=expert.spec.limit), up.clamp(-expert.spec.limit, expert.spec.limit)
        return torch.stack([expert.function(gate.to(dtype), up.to(dtype)).float() for dtype in self._intermediates])

    def down(self, expert: Expert, hidden: Tensor) -> Tensor:
        """[S, n, I], already `quantized`, to [S, n, H]."""
        result = self._linear(hidden.flatten(0, 1), expert.down, {})
        return expert_norm(result, self._experts, expert.place).unflatten(0, hidden.shape[:2])

    def _first(self, linear: Linear, expert: Expert) -> Tensor:
        tokens = self._quantized(linear.act_quant)[self.rows[expert.place]]
        result = self._linear(tokens, linear, self._products.setdefault(linear.matrix, {}))
        result = result.to(self._first_outputs).float()
        return result.clamp(*linear.bounds) if linear.bounds else result

    def _linear(self, tokens: Tensor, linear: Linear, known: dict[ActQuant, Tensor]) -> Tensor:
        matrix, act_quant, bias, factor, _ = linear
        if self._operands != torch.float32:  # the factor is then rounded with the weights, so nothing can be shared
            values = matrix.values if factor is None else (matrix.values.T * factor).T
            result = product(tokens.to(self._operands).float(), values.to(self._operands).float())
        else:
            if act_quant not in known:
                known[act_quant] = product(tokens, matrix.values)
            result = known[act_quant] if factor is None else known[act_quant] * factor
        return result if bias is None else result + bias


def quantized(down: Linear, hidden: Tensor) -> Tensor:
    return down.act_quant.apply(as_rows(hidden)).view_as(hidden)


class Part:
    """The routed experts or the shared one. `token` [R] is each row's token, and `ids` and `weights` are [R, k].

    An expert runs once on each token that any row sends it. These P pairs are sorted by expert.
    """

    def __init__(
        self, layer: MoELayer, x: Tensor, token: Tensor, ids: Tensor, weights: Tensor, arithmetic: Arithmetic
    ) -> None:
        self.layer, self.experts, self.weights, self.arithmetic = layer, layer._experts(), weights, arithmetic
        self._x = x = layer._expert_inputs(x).to(arithmetic.inputs).float()
        self._token, self._ids = token, ids
        # Where the weight goes into the expert, no two slots have the same input.
        weighted = layer.spec.weight_on_input
        source = torch.arange(ids.numel(), device=ids.device).view_as(ids) if weighted else token[:, None]
        sources = max(ids.numel(), len(x))
        places, none = layer._held_ids(ids), self.experts.up.experts * sources
        keys = (places * sources + source).where(places >= 0, none)
        pairs, inverse = torch.cat([keys.flatten(), keys.new_tensor([none])]).unique(return_inverse=True)
        self.pair = inverse[:-1].view(ids.shape)  # [R, k]: P for a slot that names no expert here
        self.place, source = pairs[:-1] // sources, pairs[:-1] % sources  # [P]
        self.token = token[source // ids.shape[1]] if weighted else source
        inputs = x[self.token] * weights.flatten()[source, None] if weighted else x[self.token]
        used, counts = (each.tolist() for each in self.place.unique_consecutive(return_counts=True))
        rows = (slice(*ends) for ends in pairwise(accumulate(counts, initial=0)))
        self.runner = run = Runner(self.experts, inputs, dict(zip(used, rows, strict=True)), arithmetic)

        results, gates, ups = [], [], []
        for experts in run.runs():
            results += run(experts)
            for gate, up in map(run.gate_and_up, experts):
                gates += [] if gate is None else [gate]
                ups.append(up)
        self.results = self.joined(results)  # [S, P + 1, H], unweighted
        self.gate = torch.cat(gates) if gates else None  # [P, I]
        self.up = torch.cat(ups) if ups else self.results.new_empty(0, self.experts.up.rows)
        self.right = self.total(weights)

    @property
    def is_quantized(self) -> bool:
        return not isinstance(self.experts.down.stack, Plain)

    def clamped(self) -> tuple[int, int]:
        """How many values of gate and of up the limit cuts."""
        limit = self.experts.spec.limit
        return 0 if self.gate is None else int((self.gate > limit).sum()), int((self.up.abs() > limit).sum())

    def joined(self, results: Sequence[Tensor]) -> Tensor:
        """What the runner gave, with a last row of zeros."""
        styles = len(results[0]) if results else len(self.arithmetic.intermediates)
        return torch.cat([*results, self.weights.new_zeros(styles, 1, self.experts.down.rows)], 1)

    def in_the_sum(self, weights: Tensor) -> Tensor:
        """What multiplies each result. A weight on an expert's input can only be kept or zeroed."""
        return (weights != 0).float() if self.layer.spec.weight_on_input else weights

    def total(self, weights: Tensor, results: Tensor | None = None) -> Tensor:
        """The weighted sum, and what the layer does to it."""
        layer, results = self.layer, self.results if results is None else results
        out = results.new_zeros(len(results), len(weights), results.shape[2])
        for pair, weight in zip(self.pair.T, self.in_the_sum(weights).T, strict=True):
            out += results[:, pair] * weight[:, None]
        if layer.spec.zero_experts and 0 in (layer._origin.held or [0]):
            out += add_zero_experts(self._x[self._token], weights, self._ids, layer.num_experts, None)
        out = _normed(out, layer, "output_norm")
        projection = layer.extras.get("latent_up")
        return out if projection is None else product(as_rows(out), projection).unflatten(0, out.shape[:2])

    def replay(self, mistakes: Sequence[Mistake]) -> dict[Mistake, Tensor]:
        """Those of the mistakes that some expert in use allows."""
        results: dict[Mistake, Tensor] = {}
        for expert in self.runner.each():
            variants = {mistake: made for mistake in mistakes if (made := mistake.make(expert)) is not None}
            for mistake, result in zip(variants, self.runner(list(variants.values())), strict=True):
                if mistake not in results:
                    results[mistake] = self.results.clone()
                results[mistake][:, self.runner.rows[expert.place]] = result
        return {mistake: self.total(self.weights, each) for mistake, each in results.items()}

    def every_expert(self, tokens: Tensor, style: int) -> Tensor:
        """[n, E, H]: what each expert would give for each of the tokens."""
        arithmetic = self.arithmetic._replace(intermediates=self.arithmetic.intermediates[style : style + 1])
        x, places = self._x[tokens], range(self.experts.up.experts)
        if self.layer.spec.weight_on_input:
            x = x * self.weights[tokens, :1]  # engines allow that only with one expert for a token
        run = Runner(self.experts, x, dict.fromkeys(places, slice(0, len(x))), arithmetic)
        return torch.stack([result[0] for experts in run.runs() for result in run(experts)], 1)
