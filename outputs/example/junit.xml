<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="labkit" timestamp="2026-12-29T17:54:08" time="131.326" tests="9" failures="0" errors="0" skipped="0">
    <testcase classname="labkit" name="01_load_weights" time="9.954">
      <system-out>NVFP4 bits per weight = 4.5
bytes changed by saving and loading = 0
weights of the block that differ when decoded by hand = 0
NVFP4 weight error, worst matrix of expert 0 = 0.09296
findings that would break a run = 0
planted defects that were missed = 0
to run it again: labkit run 01_load_weights</system-out>
    </testcase>
    <testcase classname="labkit" name="02_fused_moe" time="13.030">
      <system-out>share of tokens routed unlike the reference = 0
routing weights, median row = 1.62e-06
busiest expert over the mean = 4.864
bf16, whole output = 0.002396
bf16, worst row = 0.003215
nvfp4, whole output = 0.002747
nvfp4, worst row = 0.003269
values that differ in a second call = 0
whole layer, whole output = 0.002396
whole layer, worst row = 0.003215
reference against transformers = 5.783e-07
to run it again: labkit run 02_fused_moe</system-out>
    </testcase>
    <testcase classname="labkit" name="03_error_histograms" time="14.425">
      <system-out>kernel error, whole output = 0.002747
kernel error, worst row = 0.003265
quantization error, median row = 0.1632
error budget, share of its limit that the kernel used = 0.3908
kernel error, worst expert = 0.002491
formats, share of the error limit that the worst timed call used = 0.6268
formats, bf16, T = 16 = 190.3 µs
formats, fp8-block, T = 16 = 105.7 µs
formats, fp8-channel, T = 16 = 115.2 µs
formats, fp8-tensor, T = 16 = 105.1 µs
formats, int8, T = 16 = 110.3 µs
formats, int4, T = 16 = 64.59 µs
formats, nvfp4, T = 16 = 68.71 µs
formats, mxfp4, T = 16 = 68.9 µs
to run it again: labkit run 03_error_histograms</system-out>
    </testcase>
    <testcase classname="labkit" name="04_latency" time="20.036">
      <system-out>eager, share of the error limit that the worst timed call used = 0.4786
eager, labkit bf16, T = 16 = 236.7 µs
eager, labkit bf16, T = 704 = 430.9 µs
eager, labkit nvfp4, T = 16 = 113.2 µs
eager, labkit nvfp4, T = 704 = 230.4 µs
eager, transformers eager, T = 16 = 15,763 µs
eager, transformers eager, T = 704 = 29,644 µs
eager, transformers grouped_mm, T = 16 = 747.9 µs
eager, transformers grouped_mm, T = 704 = 1141 µs
latency, share of the error limit that the worst timed call used = 0.551
latency, bf16, T = 1 = 33.88 µs
latency, bf16, T = 8192 = 1116 µs
latency, fp8-block, T = 1 = 23.56 µs
latency, fp8-block, T = 8192 = 812.1 µs
latency, int4, T = 1 = 20.52 µs
latency, int4, T = 8192 = 1044 µs
latency, nvfp4, T = 1 = 21.55 µs
latency, nvfp4, T = 8192 = 1094 µs
routing, share of the error limit that the worst timed call used = 0.4873
routing, even, T = 16 = 258.3 µs
routing, even, T = 704 = 419.9 µs
routing, skewed by 1, T = 16 = 149 µs
routing, skewed by 1, T = 704 = 377.9 µs
routing, the router's own, T = 16 = 183.5 µs
routing, the router's own, T = 704 = 378.7 µs
to run it again: labkit run 04_latency</system-out>
    </testcase>
    <testcase classname="labkit" name="05_fp8_blocks" time="10.787">
      <system-out>error of a column outside the outlier's blocks = 0.02683
codes that differ from the reference's, per tensor = 0
codes that differ from the reference's, per token = 0
codes that differ from the reference's, groups of 128 = 0
quantizer, share of the error limit that the worst timed call used = 0
quantizer, per token, T = 16 = 1.722 µs
quantizer, per token, T = 8192 = 18.92 µs
quantizer, groups of 128, T = 16 = 1.661 µs
quantizer, groups of 128, T = 8192 = 19.05 µs
dense matmul, mean abs ratio = 0.0001762
dense matmul, share of the error limit that the worst timed call used = 0.2774
dense matmul, bf16, T = 16 = 12.15 µs
dense matmul, bf16, T = 8192 = 284.3 µs
dense matmul, fp8-block, T = 16 = 9.184 µs
dense matmul, fp8-block, T = 8192 = 201 µs
W8A8 kernel error, whole output = 0.002018
W8A8 kernel error, worst row = 0.02432
W8A8 kernel error, median row = 0.003097
W8A8 quantization error, median row = 0.06331
layer, share of the error limit that the worst timed call used = 0.551
layer, bf16, T = 16 = 190.4 µs
layer, bf16, T = 8192 = 1115 µs
layer, fp8-block, T = 16 = 105.6 µs
layer, fp8-block, T = 8192 = 808.6 µs
to run it again: labkit run 05_fp8_blocks</system-out>
    </testcase>
    <testcase classname="labkit" name="06_int4_int8" time="15.731">
      <system-out>int4 quantization error, median row = 0.2549
int4 error over int8 error = 17.13
int8, groups of 128, whole output = 0.003543
int8, groups of 128, worst row = 0.005572
int4, groups of 128, whole output = 0.003289
int4, groups of 128, worst row = 0.004444
int4, groups of 32, whole output = 0.003634
int4, groups of 32, worst row = 0.004374
int4, groups of 128, act-order, whole output = 0.00311
int4, groups of 128, act-order, worst row = 0.004334
layer, share of the error limit that the worst timed call used = 0.515
layer, bf16, T = 16 = 190.2 µs
layer, bf16, T = 8192 = 1116 µs
layer, int8, groups of 128, T = 16 = 110.7 µs
layer, int8, groups of 128, T = 8192 = 1293 µs
layer, int4, groups of 128, T = 16 = 64.95 µs
layer, int4, groups of 128, T = 8192 = 1044 µs
layer, int4, groups of 32, T = 16 = 88.76 µs
layer, int4, groups of 32, T = 8192 = 1439 µs
layer, int4, groups of 128, act-order, T = 16 = 79.4 µs
layer, int4, groups of 128, act-order, T = 8192 = 2315 µs
routed GEMM, whole output = 0.002126
routed GEMM, worst row = 0.002428
routed GEMM summed over experts, mean abs ratio = 0.002111
routed GEMM, share of the error limit that the worst timed call used = 0.277
routed GEMM, bf16, T = 16 = 64.95 µs
routed GEMM, bf16, T = 704 = 136.4 µs
routed GEMM, int4, groups of 128, T = 16 = 24.4 µs
routed GEMM, int4, groups of 128, T = 704 = 64.32 µs
to run it again: labkit run 06_int4_int8</system-out>
    </testcase>
    <testcase classname="labkit" name="07_nvfp4_shared_expert" time="9.011">
      <system-out>W4A4 against W4A16, median row = 0.163
W4A4 against W4A16, cosine = 0.9942
merging the global scales, median row = 0.0254
planted faults that pass check = 0
W4A16, whole output = 0.002281
W4A16, worst row = 0.002591
W4A4, whole output = 0.001686
W4A4, worst row = 0.01454
W4A4, median row = 0.001658
W4A4 on four tokens, whole output = 0.001651
W4A4 on four tokens, worst row = 0.001662
latency, share of the error limit that the worst timed call used = 0.3931
latency, W4A16, T = 4 = 51.73 µs
latency, W4A16, T = 8192 = 1806 µs
latency, W4A4, T = 4 = 60.2 µs
latency, W4A4, T = 8192 = 1920 µs
to run it again: labkit run 07_nvfp4_shared_expert</system-out>
    </testcase>
    <testcase classname="labkit" name="08_layer_drift" time="12.466">
      <system-out>W4A16 kernel error, whole output = 0.002802
W4A16 kernel error, worst row = 0.002975
W4A4 kernel error, whole output = 0.002356
W4A4 kernel error, worst row = 0.005537
W4A4 kernel error, median row = 0.002345
non-finite values = 0
W4A4 local error, worst layer = 0.1634
W4A4 accumulated error, median row = 0.04444
latency, share of the error limit that the worst timed call used = 0.4767
latency, W4A16, T = 5 = 287.3 µs
latency, W4A16, T = 8192 = 10,214 µs
latency, W4A4, T = 5 = 306.3 µs
latency, W4A4, T = 8192 = 10,591 µs
skipped: The checkpoint comes quantized, so the drift from its original weights cannot be shown.
to run it again: labkit run 08_layer_drift</system-out>
    </testcase>
    <testcase classname="labkit" name="09_debug_a_kernel" time="25.886">
      <system-out>false alarms = 0
planted faults that were not named = 0
cases that catch the forgotten tile = 3
cases that the Triton kernel fails = 0
cases that your kernel fails = 0
to run it again: labkit run 09_debug_a_kernel</system-out>
    </testcase>
  </testsuite>
</testsuites>
