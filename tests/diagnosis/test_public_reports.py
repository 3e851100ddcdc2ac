"""Public reports of wrong MoE numbers, each planted in a plain PyTorch layer that shares nothing with labkit's.

A class overrides the step of `Engine` that the report blames. Its `step` is model-labelled, and was written before
`diagnose` first saw it. The mechanisms are taken from excerpts of the threads, and scaled down to small layers.
"""

import functools

import pytest
import torch
import torch.nn.functional as F

import labkit

TOKENS, EXPERTS = 96, 16


def normal(*shape, std=1.0):
    return torch.randn(*shape) * std


def matrices(count, hidden, width, gain):
    """Gate, up and down. Rows and columns differ in size, as trained ones do, so that their scales differ too."""
    shapes = [(width, hidden, gain), (width, hidden, gain), (hidden, width, 1.0)]
    return [
        (normal(count, n, k, std=g / k**0.5) * normal(count, n, 1, std=0.2).exp() * normal(k, std=0.2).exp()).bfloat16()
        for n, k, g in shapes
    ]


def build(hidden=128, width=64, top_k=4, gain=1.0, shared=False, extras=None, act=None, **routing):
    act = act or {}
    gate, up, down = matrices(EXPERTS, hidden, width, gain)
    expert = labkit.MoELayer(*matrices(1, hidden, width, gain), None, 1, renormalize=False, **act) if shared else None
    router = normal(EXPERTS, hidden, std=hidden**-0.5).bfloat16()
    gate = None if act.get("act_fn") == "relu2" else gate
    options = {"renormalize": True, **routing, **act}
    return labkit.MoELayer(gate, up, down, router, top_k, shared_expert=expert, extras=extras, **options)


def deepseek(bias=0.0):
    extras = {"selection_bias": normal(EXPERTS, std=0.1) + bias}
    return build(shared=True, extras=extras, score="sigmoid", scaling=2.5, groups=4, kept_groups=2)


def gpt_oss(width=64):
    biases = {"gate_bias": width, "up_bias": width, "down_bias": 128}
    extras = {name: normal(EXPERTS, size, std=0.3) for name, size in biases.items()}
    return build(width=width, gain=2.0, extras=extras, act=OAI)


def act_order():
    layer = build(width=128)
    g_idx = torch.stack([torch.randperm(128) // 32 for _ in range(EXPERTS)]).int()
    down = labkit.quantize(layer.down, "int4", group_size=32, g_idx=g_idx)
    return layer.quantize("int4", group_size=32).replace(down=down)


OAI = {"act_fn": "gpt-oss", "swiglu_limit": 7.0}
FAMILIES = {
    "qwen": build,
    "qwen-shared": lambda: build(shared=True),
    "ragged": lambda: build(hidden=96, width=96),
    "odd": lambda: build(hidden=63),
    "top-1": lambda: build(top_k=1),
    "switch": lambda: build(top_k=1, renormalize=False),
    "top-2": lambda: build(top_k=2, renormalize=False),
    "sigmoid": lambda: build(score="sigmoid", renormalize=False),
    "ernie": lambda: build(extras={"selection_bias": normal(EXPERTS, std=0.03)}),
    "lfm2": lambda: build(score="sigmoid", extras={"selection_bias": normal(EXPERTS, std=0.05)}),
    "deepseek": deepseek,
    "deepseek-negative": lambda: deepseek(bias=-0.7),
    "llama4": lambda: build(top_k=1, shared=True, score="sigmoid", renormalize=False, weight_on_input=True),
    "gpt-oss": gpt_oss,
    "gpt-oss-square": lambda: gpt_oss(width=128),
    "minimax": lambda: build(gain=2.0, shared=True, score="sigmoid", act=OAI),
    "step": lambda: build(gain=2.0, act={"swiglu_limit": 3.0, "clamp": "after"}),
    "relu2": lambda: build(act={"act_fn": "relu2"}).quantize("fp8-channel").with_activations("none"),
    "nvfp4": lambda: build().quantize("nvfp4"),
    "mxfp4": lambda: build(hidden=192, width=192).quantize("mxfp4"),
    "mxfp4-a8": lambda: build(width=128).quantize("mxfp4").with_activations("mxfp8"),
    "int4": lambda: build(width=128).quantize("int4", group_size=32),
    "act-order": act_order,
    "asymmetric": lambda: build().quantize("int4", group_size=32, symmetric=False),
    "wide": lambda: build(hidden=256, width=128),
}


@functools.cache
def case_of(family):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layer = FAMILIES[family]()
        return layer, normal(TOKENS, layer.hidden_size).bfloat16()


def values(weight):
    return weight.dequantize() if isinstance(weight, labkit.QuantizedTensor) else weight.float()


def with_scales(weight, scales):
    return labkit.QuantizedTensor.from_parts(weight.format, **weight.parts() | {"scales": scales}).dequantize()


def mx_scales(rows):
    """A power of two for each 32 values."""
    amax = rows.unflatten(-1, (-1, 32)).abs().amax(-1).clamp_min(1e-10)
    return (amax / 448).log2().ceil().exp2().repeat_interleave(32, -1)


class Engine:
    """A right layer. Rows are pairs of a token and a slot, sorted by expert as a grouped GEMM takes them."""

    def __init__(self, layer):
        self.layer, self.spec, self.extras = layer, layer.spec, layer.extras

    def __call__(self, x):
        weights, ids = self.route(x.float() @ self.layer.router.float().T)
        routed = self.combine(self.experts(x.float(), weights, ids), weights, ids)
        return self.finish(routed, self.shared(x.float()) if self.layer.shared_expert else 0).to(x.dtype)

    def route(self, logits):
        scores = self.score(logits)
        ids = self.choose(scores + self.extras.get("selection_bias", 0))
        return self.normalize(self.weigh(logits, scores, ids)) * self.spec.scaling, ids

    def score(self, logits):
        return logits.sigmoid() if self.spec.score == "sigmoid" else logits.softmax(-1)

    def choose(self, ranks, more=0, masked=-torch.inf):
        if self.spec.groups > 1:
            grouped = ranks.unflatten(-1, (self.spec.groups, -1))
            best = grouped.topk(2).values.sum(-1).topk(self.spec.kept_groups).indices
            kept = F.one_hot(best, self.spec.groups).sum(1).bool()
            ranks = grouped.masked_fill(~kept[..., None], masked).flatten(1)
        return ranks.topk(self.spec.top_k + more).indices

    def weigh(self, logits, scores, ids):
        return scores.gather(1, ids)

    def normalize(self, weights):
        return weights / weights.sum(-1, keepdim=True) if self.spec.renormalize else weights

    def experts(self, x, weights, ids):
        """[T, k, H], before the weighted sum."""
        order = ids.flatten().argsort(stable=True)
        self.owner, self.weights = ids.flatten()[order], weights.flatten()[order, None]
        rows = self.gather(x[order // ids.shape[1]])
        out = self.down(self.activate(*self.gate_up(rows)))
        return out[order.argsort()].unflatten(0, ids.shape)

    def gather(self, rows):
        return rows * self.weights if self.spec.weight_on_input else rows

    def matrix(self, role):
        return values(getattr(self.layer, role))

    def bias(self, role):
        return self.extras[f"{role}_bias"][self.owner] if f"{role}_bias" in self.extras else 0

    def rounded(self, rows, role):
        if self.spec.activations != "mxfp8":
            return rows
        return (rows / mx_scales(rows)).to(torch.float8_e4m3fn).float() * mx_scales(rows)

    def gemm(self, rows, matrix):
        return torch.cat([rows[self.owner == e] @ matrix[e].T for e in range(EXPERTS)])

    def project(self, rows, role):
        return self.gemm(self.rounded(rows, role), self.matrix(role)) + self.bias(role)

    def gate_up(self, rows):
        return self.project(rows, "gate") if self.spec.gated else None, self.project(rows, "up")

    def activate(self, gate, up):
        limit = self.spec.limit
        if self.spec.act_fn == "relu2":
            return up.relu().square()
        if self.spec.act_fn == "gpt-oss":
            return swiglu_oai(gate, up)
        gate = F.silu(gate).clamp(max=limit) if self.spec.clamp == "after" else F.silu(gate.clamp(max=limit))
        return gate * up.clamp(-limit, limit)

    def down(self, rows):
        return self.project(rows, "down")

    def combine(self, outputs, weights, ids):
        return outputs.sum(1) if self.spec.weight_on_input else (outputs * weights[..., None]).sum(1)

    def shared(self, x, activate=None, channels=slice(None)):
        gate, up, down = (values(getattr(self.layer.shared_expert, role))[0] for role in ("gate", "up", "down"))
        return (activate or self.activate)(x @ gate.T, x @ up.T)[:, channels] @ down[:, channels].T

    def finish(self, routed, shared):
        return routed + shared


def swiglu_oai(gate, up):
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


def overrun(matrix, columns):
    """Each row read on into those that follow it in memory."""
    flat = F.pad(matrix.flatten(), (0, columns))
    return flat.as_strided((*matrix.shape[:-1], columns), matrix.contiguous().stride())


REPORTS = []


def report(step, family, url):
    def register(engine):
        REPORTS.append(pytest.param(engine, family, step, id=engine.__name__))
        engine.url = url
        return engine

    return register


@report("routing", "ernie", "https://github.com/huggingface/transformers/pull/39581")
class SelectionBiasEntersTheWeights(Engine):
    def weigh(self, logits, scores, ids):
        return (scores + self.extras["selection_bias"]).gather(1, ids)


@report("routing", "top-2", "https://github.com/JieShibo/MoLE/issues/7")
class TenExpertsForTwo(Engine):
    def choose(self, ranks):
        return super().choose(ranks, more=8)


@report("routing", "deepseek-negative", "https://github.com/sgl-project/sglang/pull/3705")
class GroupsAreMaskedWithZero(Engine):
    def choose(self, ranks):
        return super().choose(ranks, masked=0.0)


@report("routing", "sigmoid", "https://github.com/MetaX-MACA/vLLM-metax/issues/270")
class SigmoidKernelReturnsSoftmaxWeights(Engine):
    def weigh(self, logits, scores, ids):
        return logits.softmax(-1).gather(1, ids)


@report("routing", "top-1", "https://github.com/databricks/megablocks/pull/87")
class TopOneIsNormalizedOverTheBatch(Engine):
    def normalize(self, weights):
        return weights / weights.sum()


@report("routing", "deepseek", "https://github.com/sgl-project/sglang/pull/8125")
class SharedExpertTakesASlotOfAnUnsortedTopK(Engine):
    def choose(self, ranks):
        return super().choose(ranks, more=1).sort(-1).values[:, :-1]


@report("routing", "lfm2", "https://github.com/ml-explore/mlx-lm/issues/1883")
class SoftmaxForSigmoidWithTheBiasInTheWeights(SelectionBiasEntersTheWeights):
    def score(self, logits):
        return logits.softmax(-1)


@report("routing", "switch", "https://github.com/NVIDIA/Megatron-LM/issues/894")
class SoftmaxComesAfterTopOne(Engine):
    def weigh(self, logits, scores, ids):
        return logits.gather(1, ids).softmax(-1)


@report("routing", "llama4", "https://github.com/vllm-project/vllm/pull/16801")
class BfloatWeightsAreReadAsFloat32(Engine):
    def route(self, logits):
        weights, ids = super().route(logits)
        return F.pad(weights.bfloat16().flatten(), (0, weights.numel())).view(torch.float32).view_as(weights), ids


@report("gate-up", "gpt-oss", "https://github.com/ROCm/ATOM/pull/885")
class ConcatenatedRowsAreReadAsInterleaved(Engine):
    def gate_up(self, rows):
        both = torch.cat(super().gate_up(rows), -1)
        return both[:, ::2], both[:, 1::2]


@report("gate-up", "gpt-oss", "https://github.com/vllm-project/vllm/pull/29273")
class InterleavedRowsAreReadAsHalves(Engine):
    def gate_up(self, rows):
        return torch.stack(super().gate_up(rows), -1).flatten(1).chunk(2, -1)


@report("gate-up", "qwen", "https://github.com/meta-pytorch/applied-ai/issues/25")
class ColumnMajorGridMissesTiles(Engine):
    """Both GEMMs share the kernel, so gate and up are the first to go wrong."""

    def tiled(self, out, block=32):
        grid_m, grid_n = len(out) // block, out.shape[1] // block
        pid = torch.arange(grid_m * grid_n)
        written = torch.zeros(grid_m, grid_n)
        written[pid % grid_n, pid // grid_m] = 1
        return out * written.repeat_interleave(block, 0).repeat_interleave(block, 1)

    def gate_up(self, rows):
        return self.tiled(torch.cat(super().gate_up(rows), -1)).chunk(2, -1)

    def down(self, rows):
        return self.tiled(super().down(rows))


@report("gate-up", "nvfp4", "https://github.com/flashinfer-ai/flashinfer/issues/3548")
class InputGlobalScaleIsNeverDividedOut(Engine):
    def gather(self, rows):
        return rows * 448 * 6 / rows.abs().max()


@report("gate-up", "ragged", "https://github.com/huggingface/kernels-community/issues/1158")
class GateUpReadsPastHidden(Engine):
    def gate_up(self, rows):
        return [self.gemm(overrun(rows, 128), overrun(self.matrix(role), 128)) for role in ("gate", "up")]


@report("gate-up", "gpt-oss", "https://github.com/vllm-project/vllm/pull/46645")
class ExpertBiasesAreNotPassed(Engine):
    def bias(self, role):
        return 0


@report("gate-up", "mxfp4", "https://github.com/ROCm/aiter/pull/4108")
class PaddedScalesAreAddressedAsUnpadded(Engine):
    """Without the swizzle. Both GEMMs again."""

    def matrix(self, role):
        weight = getattr(self.layer, role)
        scales = weight.parts()["scales"]
        stored = F.pad(scales, (0, 2)).flatten(1)
        return with_scales(weight, stored[:, : scales[0].numel()].reshape(scales.shape))


@report("gate-up", "relu2", "https://github.com/flashinfer-ai/flashinfer/pull/2809")
class ChannelScalesAreAppliedAgainAfterRelu2(Engine):
    def activate(self, gate, up):
        return super().activate(gate, up) * self.layer.up.parts()["scales"][self.owner, :, 0]


@report("activation", "qwen", "https://github.com/microsoft/onnxruntime/issues/28738")
class GptOssConstantsAreHardCoded(Engine):
    def activate(self, gate, up):
        return swiglu_oai(gate, up)


@report("activation", "gpt-oss", "https://github.com/vllm-project/vllm-ascend/pull/11916")
class AlphaIsIgnoredSoPlainSwigluRuns(Engine):
    def activate(self, gate, up):
        return F.silu(gate.clamp(max=7)) * up.clamp(-7, 7)


@report("activation", "minimax", "https://github.com/ROCm/ATOM/pull/2027")
class SharedExpertAloneRunsSilu(Engine):
    def shared(self, x):
        return super().shared(x, lambda gate, up: F.silu(gate.clamp(max=7)) * up.clamp(-7, 7))


@report("activation", "step", "https://github.com/flashinfer-ai/flashinfer/pull/3492")
class SwigluStepIsPromotedToSwigluBias(Engine):
    def activate(self, gate, up):
        return F.silu(gate.clamp(max=3)) * up.clamp(-3, 3)


@report("down", "gpt-oss", "https://github.com/NVIDIA-NeMo/Automodel/pull/2591")
class DownBiasIsNotWeighted(Engine):
    def bias(self, role):
        return super().bias(role) / (self.weights if role == "down" else 1)


@report("down", "mxfp4-a8", "https://github.com/ROCm/FlyDSL/pull/932")
class ActivationScalesAreIndexedByTileNotByChunk(Engine):
    def rounded(self, rows, role):
        right = super().rounded(rows, role)
        row = torch.arange(len(rows))
        read = F.pad(mx_scales(rows), (0, 0, 0, len(rows)))[row // 16 * 32 + row % 16]
        return right / mx_scales(rows) * read if role == "down" else right


@report("down", "act-order", "https://github.com/sgl-project/sglang/pull/35955")
class ActOrderScalesAreShardedThoughEachRankNeedsAll(Engine):
    """A group beyond a rank's half of the table wraps around."""

    def down(self, rows):
        scales = self.layer.down.parts()["scales"]
        ranks = [with_scales(self.layer.down, half.repeat(1, 1, 2)) for half in scales.chunk(2, -1)]
        return self.gemm(rows, torch.cat([ranks[0][..., :64], ranks[1][..., 64:]], -1))


@report("down", "int4", "https://github.com/vllm-project/vllm/issues/41511")
class ScalesAreNotShardedAlongK(Engine):
    """Each of two ranks spreads the whole table over its half of K."""

    def down(self, rows):
        return self.gemm(rows, with_scales(self.layer.down, self.layer.down.parts()["scales"].repeat(1, 1, 2)))


@report("down", "ragged", "https://github.com/huggingface/kernels-community/pull/1159")
class DownReadsTheNextTokensIntermediate(Engine):
    def down(self, rows):
        return self.gemm(overrun(rows, 128), overrun(self.matrix("down"), 128))


@report("down", "gpt-oss-square", "https://github.com/EfficientMoE/MoE-Infinity/pull/136")
class SquareDownIsTransposed(Engine):
    def down(self, rows):
        return self.gemm(rows, self.matrix("down").mT) + self.bias("down")


@report("combine", "llama4", "https://github.com/vllm-project/llm-compressor/pull/1907")
class WeightIsAppliedAfterTheExpert(Engine):
    def gather(self, rows):
        return rows

    def combine(self, outputs, weights, ids):
        return (outputs * weights[..., None]).sum(1)


@report("combine", "llama4", "https://github.com/vllm-project/vllm/pull/43694")
class WeightIsAppliedOnInputAndOutput(Engine):
    def combine(self, outputs, weights, ids):
        return (outputs * weights[..., None]).sum(1)


@report("combine", "qwen", "https://github.com/vllm-project/vllm/pull/52639")
class CombineGathersFromTheNodesOfOtherTokens(Engine):
    def combine(self, outputs, weights, ids):
        asked = (ids[..., None] // 4 == ids.roll(TOKENS // 4, 0)[:, None] // 4).any(-1)
        return super().combine(outputs, weights * asked, ids)


@report("combine", "deepseek", "https://github.com/sgl-project/sglang/pull/29059")
class SharedExpertIsDividedByTheRoutedScaling(Engine):
    def finish(self, routed, shared):
        return routed + shared / self.spec.scaling


@report("combine", "switch", "https://github.com/vllm-project/vllm/pull/30531")
class TheOnlyExpertIsSummedAsFirstAndAsLast(Engine):
    def combine(self, outputs, weights, ids):
        return outputs[:, 0] * weights[:, :1] + outputs[:, -1] * weights[:, -1:]


@report("combine", "odd", "https://github.com/stew675/llama-cpp-rdna-boosts/issues/19")
class VectorizedSumDropsTheLastColumns(Engine):
    def combine(self, outputs, weights, ids):
        return F.pad(super().combine(outputs, weights, ids)[:, :60], (0, 3))


@report("combine", "qwen-shared", "https://github.com/vllm-project/tpu-inference/pull/3435")
class SharedExpertIsNotReduced(Engine):
    def shared(self, x):
        return super().shared(x, channels=slice(32))


@report("combine", "qwen", "https://github.com/sgl-project/sglang/pull/32963")
class ReducedOverExpertRanksButNotTensorRanks(Engine):
    def down(self, rows):
        return self.gemm(rows[:, :32], self.matrix("down")[..., :32])


@report("combine", "deepseek", "https://github.com/sgl-project/sglang/pull/35535")
class ReplicatedSharedExpertIsSummedOverRanks(Engine):
    def finish(self, routed, shared):
        return routed + 8 * shared


@report("combine", "qwen-shared", "https://github.com/Avarok-Cybersecurity/atlas/pull/240")
class ReplicatedExpertsAreAllReduced(Engine):
    def finish(self, routed, shared):
        return 2 * routed + shared


# A second batch, found after the fits had been widened for the misses among those above.


@report("routing", "qwen", "https://github.com/vllm-project/vllm-xpu-kernels/issues/453")
class TheSortKeepsOnlyItsFirstIndex(Engine):
    def experts(self, x, weights, ids):
        return super().experts(x, weights, ids) * (torch.arange(ids.numel()).view_as(ids) == 0)[..., None]


@report("routing", "qwen", "https://github.com/vllm-project/vllm/pull/31938")
class ExpertMapPointsAtSlotsThatHoldAnotherLayer(Engine):
    def matrix(self, role):
        right = super().matrix(role)
        stale = torch.randn(right[12:].shape, generator=torch.Generator().manual_seed(len(role))) * right.std()
        return torch.cat([right[:12], stale])


@report("gate-up", "asymmetric", "https://github.com/sgl-project/sglang/pull/37759")
class OnlyATilesFirstZeroPointsAreLoaded(Engine):
    def matrix(self, role):
        parts = getattr(self.layer, role).parts()
        parts["zeros"] = parts["zeros"][..., ::2].repeat_interleave(2, -1)
        return labkit.QuantizedTensor.from_parts("int4", **parts).dequantize()


@report("gate-up", "wide", "https://github.com/Avarok-Cybersecurity/atlas/pull/474")
class TilesOf64OnAGridFor128(Engine):
    def project(self, rows, role):
        out = super().project(rows, role)
        return out * (torch.arange(out.shape[1]) < out.shape[1] // 2)


@report("gate-up", "mxfp4-a8", "https://github.com/vllm-project/vllm-xpu-kernels/pull/446")
class ActivationScalesAreIgnored(Engine):
    def rounded(self, rows, role):
        return super().rounded(rows, role) / mx_scales(rows)


@report("gate-up", "deepseek", "https://github.com/FlashML-org/FreeToken/pull/463")
class SharedExpertReadsTheRoutedOutput(Engine):
    def finish(self, routed, shared):
        return routed + self.shared(routed)


@report("down", "qwen", "https://github.com/vllm-project/vllm/pull/29219")
class DownOverwritesItsOwnInput(Engine):
    def down(self, rows):
        memory = F.pad(rows, (0, 0, 0, len(rows)))
        out = memory.view(len(rows), -1)
        for tile in torch.arange(len(rows)).split(16):
            out[tile] = torch.einsum("ri,rhi->rh", memory[tile], self.matrix("down")[self.owner[tile]])
        return out


@pytest.mark.parametrize("family", FAMILIES)
def test_the_engine_without_a_bug_is_right(family):
    layer, x = case_of(family)
    assert labkit.compare(Engine(layer)(x.float()), layer.reference(x)).median_row < 1e-5


# The output does not show the blamed step. These get another, or none, and words that cover the true cause too.
NOT_SHOWN = {
    ColumnMajorGridMissesTiles: ("routing", "tiles that a GEMM's grid misses"),
    CombineGathersFromTheNodesOfOtherTokens: ("routing", "the dispatch or the combine"),
    VectorizedSumDropsTheLastColumns: ("down", "channels 60 to 62: look at the last tile of down, and of the sum"),
    DownOverwritesItsOwnInput: ("gate-up", "what down is then given"),
    ExpertMapPointsAtSlotsThatHoldAnotherLayer: (None, "the tokens of experts 12 to 15"),
}
LIKE_ANOTHER = {
    *(InputGlobalScaleIsNeverDividedOut, PaddedScalesAreAddressedAsUnpadded, OnlyATilesFirstZeroPointsAreLoaded),
    *(ActivationScalesAreIgnored, ActOrderScalesAreShardedThoughEachRankNeedsAll, SquareDownIsTransposed),
    *(DownBiasIsNotWeighted, GroupsAreMaskedWithZero, GateUpReadsPastHidden, SoftmaxForSigmoidWithTheBiasInTheWeights),
}
SENTENCES = {
    SelectionBiasEntersTheWeights: "have the selection bias in them",
    TenExpertsForTwo: "10 in all",
    ExpertBiasesAreNotPassed: "gate_bias, up_bias and down_bias are left out",
    ChannelScalesAreAppliedAgainAfterRelu2: "the scales of up's rows",
    DownReadsTheNextTokensIntermediate: "last tile of K",
    WeightIsAppliedOnInputAndOutput: "applied twice",
    SharedExpertIsDividedByTheRoutedScaling: "the routed scaling of 2.5 divides it",
    TilesOf64OnAGridFor128: "channels 64 to 127, and down channels 128 to 255",
}


@pytest.mark.parametrize(("engine", "family", "step"), REPORTS)
def test_the_step_is_found(engine, family, step, request):
    if engine in LIKE_ANOTHER and not request.config.getoption("--whole-grid"):
        pytest.skip("another bug takes the same path: --whole-grid runs it")
    layer, x = case_of(family)
    found = labkit.diagnose(layer, x, engine(layer)(x))
    step, words = NOT_SHOWN.get(engine, (step, SENTENCES.get(engine, "")))
    assert not found and found.step == step and words in " ".join(str(found).split()), f"{engine.url}: {found}"


def test_wrong_weights_on_the_input_that_no_factor_on_the_output_imitates():
    class Tripled(Engine):
        def gather(self, rows):
            return super().gather(rows) * torch.linspace(2, 4, len(rows))[:, None]

    layer, x = case_of("llama4")
    found = labkit.diagnose(layer, x, Tripled(layer)(x))
    assert found.step == "routing" and "inputs are 2 to 4 times" in found.cause


def test_faint_noise_is_not_taken_for_a_factor():
    layer, x = case_of("qwen")
    found = labkit.diagnose(layer, x, 1e-4 * x.roll(1, 0))
    assert found.step is None and found.cause == "no known fault explains this output"
