"""Every kernel compiles for every supported card, fits it, and is free of the fault that Triton 3.6 can put in."""

import gc
import itertools
import re
import threading
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl

import labkit
from labkit.arguments import Logits
from labkit.formats.act_quant import ActQuant
from labkit.kernels import combine, config, dequant, fused_moe, launch, topk
from tests.kernels import sass
from tests.kernels.compiling import SHARED_MEMORY_KIB, compiling_for
from tests.routers import make_router

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
pytestmark = pytest.mark.usefixtures("only_the_widest")

EACH_CARD = [pytest.param(card, marks=pytest.mark.each_triton if card == 90 else ()) for card in (80, 90, 120)]

# Format, its options, the tokens' dtype and the call's options: each decoder, rounding and epilogue at least once.
RECIPES = {
    "bf16": ("bf16", {}, BF16, {}),
    "nvfp4": ("nvfp4", {}, BF16, {}),
    "int4": ("int4", {}, BF16, {}),
    "fp8": ("fp8-block", {}, BF16, {}),
    "fp32": ("fp32", {}, FP32, {"swiglu_limit": 7.0, "clamp": "after"}),
    "fp32-narrowed": ("fp32", {}, BF16, {}),
    "bf16-fp16": ("bf16", {}, FP16, {}),
    "w4a4": ("nvfp4", {}, FP16, {"activations": "nvfp4", "swiglu_limit": 10.0}),
    "mxfp4-fp8": ("mxfp4", {}, BF16, {"activations": "fp8"}),
    "mxfp8": ("mxfp8", {}, BF16, {"activations": "mxfp8"}),
    "w4a8": ("int4", {}, BF16, {"activations": "fp8"}),
    "w8a8-groups": ("int8", {"symmetric": False}, BF16, {"activations": "int8"}),
    "w8a16-block": ("fp8-block", {}, BF16, {"activations": "none"}),
    "fp32-fp8": ("fp32", {}, BF16, {"activations": "fp8"}),
    "w8a16": ("fp8-channel", {}, FP16, {"activations": "none"}),
    "int8-act-order": ("int8", {"group_size": 32, "symmetric": False, "g_idx": torch.arange(512) % 16}, FP16, {}),
    "int4-fp32": ("int4", {}, FP32, {}),
}

# Counts of tokens, each of which names both experts. The most gives the widest tiles, and the others one narrower each.
MOST = 1000
FEWER = {"nvfp4": [1, 100], "int4": [1, 56], "bf16": [1], "fp8": [1]}
ON_THE_NEWEST_TRITON = ["nvfp4", "int4", "fp8"]
HOPPERS_CASES = [
    pytest.param(recipe, MOST, marks=pytest.mark.newest_triton if recipe in ON_THE_NEWEST_TRITON else ())
    for recipe in RECIPES
    if recipe != "mxfp8"  # whose loop is that of nvfp4
]
HOPPERS_CASES += [(recipe, tokens) for recipe, counts in FEWER.items() for tokens in counts]


def compile_layer(card, recipe, tokens, sms=132, size=512, with_down=True):
    format, format_options, dtype, options = RECIPES[recipe]
    gate, up, down = (
        labkit.quantize(torch.ones(2, size, size, dtype=dtype), format, **format_options) for _ in range(3)
    )
    x = torch.ones(tokens, size, dtype=dtype)
    down_gemm = fused_moe._down if with_down else lambda *arguments: None
    with compiling_for(card, sms) as kernels, patch.object(fused_moe, "_down", down_gemm):
        labkit.fused_moe(x, (gate, up), down, torch.ones(tokens, 2), 2, backend="triton", **options)
    return kernels


@pytest.fixture
def only_the_widest(monkeypatch):
    """Each width of an expert's last tile is a loop of its own to compile, and the widest needs the most."""

    def narrowing(choose):
        def widths(kind, load):
            block_m, choices = choose(kind, load)
            return block_m, choices[-1:]

        return widths

    for name in ("_generic_widths", "_prefill_widths"):
        monkeypatch.setattr(config, name, narrowing(getattr(config, name)))


def on_each_triton(*values):
    return pytest.param(*values, marks=pytest.mark.each_triton)


def gemms(kernels):
    return [kernel for kernel in kernels if kernel.name.endswith("_gemm")]


def assert_fit(kernels, card):
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_MEMORY_KIB[card] * 1024, kernel.name


@pytest.mark.filterwarnings("ignore:This GPU has no FP8")
@pytest.mark.parametrize(
    ("card", "recipe"),
    [
        *((card, "fp8") for card in (100, 120)),
        (120, "nvfp4"),  # which Blackwell holds unpacked
        *zip(itertools.cycle([89, 80, 120, 100]), RECIPES),  # 89 and 120 have the least shared memory
        *((89, recipe) for recipe in ("fp32-narrowed", "bf16-fp16", "fp8")),
    ],
)
def test_the_largest_tiles_fit_other_cards(card, recipe):
    assert_fit(compile_layer(card, recipe, MOST, with_down=recipe == "bf16"), card)  # gate and up need the most


def test_float32_sums_stay_in_registers_on_other_cards():
    [kernel] = gemms(compile_layer(80, "fp32", MOST, with_down=False))
    assert sass.spilled_bytes(kernel) == 0


@pytest.mark.parametrize(("recipe", "tokens"), HOPPERS_CASES)
def test_hoppers_tiles_fit_and_never_overwrite_an_operand_in_flight(recipe, tokens, monkeypatch):
    monkeypatch.setattr(config, "_choose_gemm", lambda problem, load: ("generic", ""))
    kernels = compile_layer(90, recipe, tokens, with_down=(recipe, tokens) in [("int4", MOST), ("nvfp4", 1)])
    assert_fit(kernels, 90)
    for kernel in gemms(kernels):
        code = sass.listing(kernel)
        assert "GMMA" in code
        assert sass.overwritten_operands(code) == []


@pytest.mark.parametrize(
    ("gemm", "recipe", "tokens"),
    [
        *(on_each_triton("decode", *case) for case in [("nvfp4", 1), ("int4", 20), ("fp8", 1), ("bf16", 20)]),
        *(on_each_triton("prefill", *case) for case in [("nvfp4", 40), ("int4", 120), ("fp8", 120), ("bf16", 120)]),
        *(("decode", *case) for case in [("int4", 1), ("fp8", 20), ("mxfp8", 1)]),
        on_each_triton("decode", "w4a8", 1),
        *(("prefill", *case) for case in [("int4", 40), ("mxfp4-fp8", 120), ("w8a16-block", 120)]),
        on_each_triton("prefill", "w4a8", 120),
    ],
)
def test_the_gluon_gemms_fit_and_keep_their_dots_in_flight(gemm, recipe, tokens):
    kernels = gemms(compile_layer(90, recipe, tokens, sms=2))
    assert [kernel.name for kernel in kernels] == [f"{gemm}_gemm"] * 2
    assert_fit(kernels, 90)
    for kernel in kernels:
        code = sass.listing(kernel)
        assert sass.overwritten_operands(code) == []
        assert sass.spilled_bytes(kernel) <= 32  # a few addresses, and no sums
        # When ptxas cannot prove that dots may overlap, it waits for each one.
        assert code.count("GMMA") >= 4 * code.count("WARPGROUP.DEPBAR")


@pytest.mark.parametrize(
    ("format", "rows", "tokens", "copies"),
    [
        ("bf16", 6144, 512, True),
        ("bf16", 6144, 300, False),
        ("int4", 6144, 300, True),
        ("int4", 6144, 128, False),
        ("bf16", 1536, 512, False),
        ("fp8-block", 6144, 512, False),
    ],
)
def test_tokens_are_sorted_only_where_that_pays(format, rows, tokens, copies):
    weight = labkit.quantize(torch.ones(2, rows, 128, dtype=BF16), format)
    x, ids = torch.ones(tokens, 128, dtype=BF16), torch.zeros(tokens, 1, dtype=torch.int64)
    with compiling_for(90, sms=2) as kernels, patch.object(fused_moe, "run_prefill"):
        labkit.routed_matmul(x, weight, ids, backend="triton")
    assert ("sort_rows" in [kernel.name for kernel in kernels]) == copies


def test_a_narrower_last_tile_has_a_loop_of_its_own(monkeypatch):
    monkeypatch.setattr(config, "_prefill_widths", lambda kind, load: (64, (32, 64)))
    [kernel] = gemms(compile_layer(90, "bf16", 120, sms=2, with_down=False))
    assert {"m64n32k16", "m64n64k16"} == set(re.findall(r"m64n\d+k16", kernel.asm["ptx"]))
    assert sass.spilled_bytes(kernel) <= 32


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("format", "columns", "out_dtype"),
    [
        ("int4", 4224, FP32),
        ("nvfp4", 4096, BF16),
        ("fp8-block", 4096, FP32),
        ("bf16", 4096, FP32),
    ],
)
def test_the_most_stages_fit(format, columns, out_dtype, tokens):
    """A product of few programs gives each the whole of an SM's memory."""
    weight, x = labkit.quantize(torch.ones(128, columns, dtype=BF16), format), torch.ones(tokens, columns, dtype=BF16)
    with compiling_for(90) as kernels:
        labkit.matmul(x, weight, out_dtype=out_dtype, backend="triton")
    assert [kernel.name for kernel in gemms(kernels)] == ["decode_gemm"]
    assert_fit(kernels, 90)


@pytest.mark.parametrize("recipe", ["int4", "fp8"])
def test_only_the_second_gemm_fetches_weights_ahead(recipe):
    codes = [kernel.asm["ptx"] for kernel in gemms(compile_layer(90, recipe, 1))]
    assert [code.index("cp.async.bulk.tensor") < code.index("griddepcontrol.wait") for code in codes] == [False, True]


@pytest.mark.parametrize(("tokens", "routes"), [(1, False), (20, True)])
def test_one_token_needs_no_launch_to_route_it(tokens, routes):
    assert ("route_tokens" in [kernel.name for kernel in compile_layer(90, "int4", tokens, sms=2)]) == routes


@pytest.mark.parametrize(("tokens", "waits_first"), [(1, []), (20, [False, True])])
def test_the_quantizers_are_left_out_or_the_first_runs_beside_the_sort(tokens, waits_first):
    kernels = compile_layer(90, "fp8", tokens, sms=2)
    codes = [kernel.asm["ptx"] for kernel in kernels if kernel.name == "quantize_units"]
    assert [code.index("griddepcontrol.wait") < code.index("ld.global") for code in codes] == waits_first


@pytest.mark.parametrize(
    ("recipe", "tokens", "sms", "overlap"),
    [
        ("int4", 20, 2, True),
        ("int4", 40, 2, True),
        ("fp8", 120, 2, True),
        ("int4", 1, 132, False),  # all its programs run at once
        ("fp8", 20, 2, False),  # the quantizer comes between
    ],
)
def test_the_gemms_overlap_only_if_they_are_neighbours_that_run_in_waves(recipe, tokens, sms, overlap):
    first, second = (kernel.asm["ptx"] for kernel in gemms(compile_layer(90, recipe, tokens, sms)))
    assert bool(re.search(r"(atom|red)\S*\.release", first)) == ("ld.acquire.gpu" in second) == overlap


def test_weights_are_not_fetched_ahead_of_a_callers_kernel():
    x, weight = (labkit.quantize(torch.ones(128, 256), "fp8-block", block=(rows, 128)) for rows in (1, 128))
    with compiling_for(90) as kernels:
        labkit.matmul(x, weight, backend="triton")
    [code] = [kernel.asm["ptx"] for kernel in kernels if kernel.name == "decode_gemm"]
    assert code.index("griddepcontrol.wait") < code.index("cp.async.bulk.tensor")


def copies_by_hint(kernel):
    """How many of TMA's copies have no hint for L2, and how many have one."""
    copies = [line for line in sass.listing(kernel).splitlines() if "UTMALDG" in line]
    hinted = sum("desc[" in line for line in copies)
    return len(copies) - hinted, hinted


@pytest.mark.parametrize(
    ("recipe", "tokens", "room", "hints"),
    [
        ("int4", 20, 2**20, True),
        ("bf16", 120, 2**20, True),
        ("fp8", 120, 2**20, True),
        ("bf16", 20, 2**10, False),  # the results would not stay in L2 anyway
        ("int4", 1, 2**20, False),
        ("bf16", 300, 2**20, False),
    ],
)
def test_weights_leave_l2_first_only_where_that_pays(recipe, tokens, room, hints, monkeypatch):
    monkeypatch.setattr(config, "_HALF_OF_L2_BYTES", room)
    for kernel in gemms(compile_layer(90, recipe, tokens, sms=2)):
        plain, hinted = copies_by_hint(kernel)
        assert plain > 0  # for experts of several tiles
        assert (hinted > 0) == hints
        assert hinted <= plain


@pytest.mark.each_triton
def test_other_peoples_kernels_pass_through_nothing_of_ours():
    hook, compile = triton.knobs.runtime.add_stages_inspection_hook, triton.compile
    kernels = gemms(compile_layer(90, "bf16", 20, sms=2))
    assert all(copies_by_hint(kernel)[1] for kernel in kernels)
    assert triton.knobs.runtime.add_stages_inspection_hook is hook is None
    assert compile.__globals__["make_backend"].__module__ == "triton.compiler.compiler"


def test_short_kernels_keep_shared_memory_but_the_quantizer_does_not(monkeypatch):
    weight, kept = labkit.quantize(torch.ones(2, 256, 256, dtype=BF16), "fp8-block"), []
    with compiling_for(90, sms=2), monkeypatch.context() as patched:
        patched.setattr(launch, "_run", lambda kernel, *arguments: SimpleNamespace(function=kernel.__name__))
        patched.setattr(launch, "_keep_shared_memory", kept.append)
        labkit.fused_moe(
            torch.ones(20, 256, dtype=BF16), (weight, weight), weight, torch.ones(20, 2), 2, backend="triton"
        )
    assert kept == ["route_tokens", "sort_pairs", "decode_gemm", "decode_gemm", "combine_pairs"]


def events_of(kernel):
    """The instructions that reach or order shared memory, in the order of the PTX, as one letter each."""
    letters = {
        "mbarrier.try_wait": "W",
        "ld.shared": "l",
        "ldmatrix": "l",
        "fence.proxy.async.shared": "F",
        "wgmma.mma_async": "M",
        "cp.async.bulk.tensor": "T",
        "bar.sync": "b",
        "mbarrier.arrive.shared": "A",
    }
    found = re.findall("|".join(map(re.escape, letters)), kernel.asm["ptx"])
    return "".join(letters[each] for each in found)


@pytest.mark.each_triton
@pytest.mark.parametrize(
    ("recipe", "tokens", "which"),
    [
        *((recipe, 20, [0, 1]) for recipe in ("int4", "fp8", "bf16")),
        *[("nvfp4", 40, [0, 1]), ("bf16", 120, [0]), ("w4a8", 120, [0])],
    ],
)
def test_a_proxy_fence_stands_between_a_full_stage_and_its_mmas(recipe, tokens, which):
    """The prefill down GEMM of bf16 has only TMA and MMAs, and needs none."""
    kernels = gemms(compile_layer(90, recipe, tokens, sms=2))
    for index in which:
        ahead_of_mmas = re.findall("W([^WM]*)M", events_of(kernels[index]))
        assert ahead_of_mmas
        assert all("F" in ahead for ahead in ahead_of_mmas)


@pytest.mark.each_triton
def test_fp8s_loop_awaits_the_next_stage_behind_its_dots_and_fences_before_the_next():
    gate_up, _ = gemms(compile_layer(90, "fp8", 120, sms=2))
    loops = re.findall("(.)M+(.)", re.sub("[^WFM]", "", events_of(gate_up)))
    assert loops == [("F", "W")] * 2  # one for each consumer


@pytest.mark.each_triton
def test_fp8s_loop_scales_each_sum_in_one_instruction():
    """The choice between the scales of a side's two halves must be settled when compiling."""
    for kernel in gemms(compile_layer(90, "fp8", 120, sms=2)):
        opcodes = [opcode.partition(".")[0] for _, opcode, _ in sass.instructions(sass.listing(kernel)).values()]
        mmas = [place for place, opcode in enumerate(opcodes) if opcode == "QGMMA"]
        first_side = Counter(opcodes[mmas[0] : mmas[4]])
        assert first_side["FFMA"] == 64
        assert first_side["FSEL"] == first_side["SEL"] == 0


@pytest.mark.each_triton
def test_a_proxy_fence_stands_between_a_token_that_the_gemm_quantized_and_its_mmas():
    for kernel in gemms(compile_layer(90, "fp8", 1, sms=2)):
        before_mmas = kernel.asm["ptx"].partition("wgmma.mma_async")[0]
        assert re.search(r"fence.proxy.async.shared.*bar.sync", before_mmas.rpartition("st.shared")[2], re.DOTALL)


@pytest.mark.each_triton
def test_a_proxy_fence_stands_between_loads_from_a_stage_and_its_refill():
    for kernel in gemms(compile_layer(90, "int4", 16, sms=2, size=1024)):
        assert kernel.name == "decode_gemm"
        before_refills = re.findall("M([^MWT]*)T", events_of(kernel))
        assert before_refills
        assert all("Fb" in before for before in before_refills)
    for kernel in gemms(compile_layer(90, "nvfp4", 40, sms=2)):
        events = events_of(kernel).replace("b", "")
        assert "lFM" in events
        assert "lM" not in events
    for kernel in gemms(compile_layer(90, "w4a8", 120, sms=2)):
        before_releases = re.findall("M([^MA]*)A", events_of(kernel).replace("b", ""))
        assert before_releases == ["F"] * 2  # one for each consumer
    for kernel in gemms(compile_layer(90, "fp8", 120, sms=2)):  # which has no such fence, so it may load no operand
        code = sass.instructions(sass.listing(kernel)).values()
        assert {operands[1].partition("[")[0] for _, opcode, operands in code if "GMMA" in opcode} == {"gdesc"}


@pytest.mark.each_triton
@pytest.mark.parametrize("recipe", ["bf16", "fp8"])
def test_a_stage_is_released_only_once_all_four_warps_are_done(recipe):
    for kernel in gemms(compile_layer(90, recipe, 120, sms=2)):
        after_mmas = re.findall("M([^MA]*)A", events_of(kernel))
        assert after_mmas
        assert all("b" in between for between in after_mmas)


@pytest.mark.each_triton
@pytest.mark.parametrize("rounding", [ActQuant("fp8", 128), ActQuant("fp8"), ActQuant("nvfp4")])
def test_the_quantizer_loads_16_bytes_at_a_time(rounding):
    with compiling_for(90) as kernels:
        fused_moe.encode_tokens(torch.ones(128, 2304, dtype=BF16), rounding)
    assert set(re.findall(r"LDG\S*", sass.listing(kernels[0]))) == {"LDG.E.128"}


@pytest.mark.parametrize(
    ("card", "tokens", "hidden", "start", "discards"),
    [
        (90, 17, 320, 0, True),
        (90, 16, 320, 0, False),
        (90, 17, 328, 0, False),
        (90, 17, 320, 8, False),
        (80, 17, 320, 0, False),
    ],
)
def test_results_are_discarded_only_in_whole_lines(card, tokens, hidden, start, discards):
    memory = torch.ones(tokens * hidden + 128, dtype=BF16)
    results = memory[-memory.data_ptr() % 128 // 2 + start :][: tokens * hidden].view(tokens, hidden)
    choices = combine.stored_choices(torch.ones(tokens, 1), torch.zeros(tokens, 1, dtype=torch.int64))
    with compiling_for(card) as kernels:
        combine.combine(results, choices, 1, None, torch.empty_like(results))
    assert ("discard.global" in kernels[0].asm["ptx"]) == discards


@pytest.mark.each_triton
def test_prefill_gemms_compile_side_by_side_and_are_launched_once(monkeypatch):
    both_compiling, threads = threading.Barrier(2, timeout=120), {}

    def listen(*, src, **others):
        threads[src.name] = threading.current_thread()
        if src.name == "prefill_gemm":
            both_compiling.wait()

    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    # No other test has these sizes, so Triton holds no kernel for them.
    w1, w2 = (labkit.quantize(torch.ones(3, *shape, dtype=BF16), "fp8-block") for shape in [(1280, 896), (896, 640)])
    with compiling_for(90, sms=2) as kernels:
        labkit.fused_moe(torch.ones(200, 896, dtype=BF16), w1, w2, torch.ones(200, 3), 2, backend="triton")
    assert threads["prefill_gemm"] is not threading.current_thread()
    launched = [kernel.name.split("_")[0] for kernel in kernels]
    assert launched == ["route", "sort", "quantize", "prefill", "prefill", "combine"]


def test_compiling_side_by_side_leaves_the_warning_filters_alone():
    before = list(warnings.filters)
    with compiling_for(90):
        launch.compile_side_by_side(partial(warnings.simplefilter, "ignore", UserWarning), torch.ones(1))
    assert warnings.filters == before


def test_garbage_is_not_collected_while_threads_compile_but_is_after_an_interrupt():
    def interrupted():
        assert not gc.isenabled()
        raise KeyboardInterrupt

    with compiling_for(90), pytest.raises(KeyboardInterrupt):
        launch.compile_side_by_side(interrupted, torch.ones(1))
    assert gc.isenabled()


@pytest.mark.each_triton
def test_a_kernel_that_does_not_compile_raises_at_its_launch():
    @triton.jit
    def broken(x):
        tl.static_assert(False, "planted")

    x = torch.ones(1)
    call = partial(launch.launch, broken, (1,), x.device, x=x)
    with compiling_for(90) as kernels:
        launch.compile_side_by_side(call, x)
        assert kernels == []
        with pytest.raises(triton.CompilationError, match="planted"):
            call()


@pytest.mark.each_triton
@pytest.mark.skipif(not triton.__version__.startswith("3.6"), reason="the fault is Triton 3.6's")
def test_the_scan_finds_the_fault_once_the_guard_is_taken_away(monkeypatch):
    @triton.jit
    def unguarded(WANTED: tl.constexpr):
        pass

    monkeypatch.setattr(dequant, "drain_dots", unguarded)
    # A new function, or Triton's caches would answer with the guarded kernel.
    monkeypatch.setattr(dequant, "nvfp4", triton.jit(dequant.nvfp4.fn))
    kernels = gemms(compile_layer(90, "nvfp4", MOST))
    assert any(sass.overwritten_operands(sass.listing(kernel)) for kernel in kernels)


@pytest.mark.parametrize("card", [80, 90])
def test_fp8_uses_its_tensor_cores_or_says_that_there_are_none(card, recwarn):
    for kernel in gemms(compile_layer(card, "fp8", MOST, with_down=False)):
        assert ("E4M3" in sass.listing(kernel)) == (card == 90)
    assert any("FP8 is emulated" in str(warning.message) for warning in recwarn) == (card == 80)


@pytest.mark.parametrize("card", EACH_CARD)
def test_the_remaining_kernels_compile(card):
    x = torch.ones(5, 256, dtype=BF16)
    bias = torch.ones(256)
    gpt_oss = labkit.load_moe(Path(__file__).parents[1] / "golden" / "gpt-oss-mxfp4")
    with compiling_for(card) as kernels:
        fused_moe.router_logits(x, x)
        fused_moe.route(Logits(x, make_router(4, True, logit_bias=bias)))
        fused_moe.route(Logits(x, make_router(8, True, "sigmoid", selection_bias=bias, groups=8, kept_groups=4)))
        hashed = make_router(6, True, "sqrtsoftplus", table=torch.zeros(9, 6, dtype=torch.int64))
        fused_moe.route(Logits(x, hashed, torch.zeros(5, dtype=torch.int64)))
        fused_moe.encode_tokens(x, ActQuant("fp8", static_scale=1.0))
        fused_moe.encode_tokens(x, ActQuant("nvfp4", static_scale=torch.ones(())))
        gpt_oss(torch.ones(5, gpt_oss.hidden_size, dtype=BF16), backend="triton")  # its activation and biases
        gate = combine.weighted(x, topk.router_of(Logits(x[:, :1], make_router(1, score="sigmoid"))))
        combine.combine(x, combine.stored_choices(x[:, 0], torch.zeros(5, dtype=torch.int32)), 1, gate, x)
    assert_fit(kernels, card)
