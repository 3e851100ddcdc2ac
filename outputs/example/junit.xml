<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="labkit" timestamp="2026-12-25T20:24:14" time="261.200" tests="9" failures="0" errors="0" skipped="0">
    <testcase classname="labkit" name="01_load_weights" time="48.067">
      <system-out>NVFP4 bits per weight = 4.5
bytes changed by saving and loading = 0
weights of the block that differ when decoded by hand = 0
NVFP4 weight error, worst matrix of expert 0 = 0.09296
findings that would break a run = 0
planted defects that were missed = 0
to run it again: labkit run 01_load_weights</system-out>
    </testcase>
    <testcase classname="labkit" name="02_fused_moe" time="62.141">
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
    <testcase classname="labkit" name="03_error_histograms" time="18.920">
      <system-out>kernel error, whole output = 0.002747
kernel error, worst row = 0.003265
quantization error, median row = 0.1632
error budget, share of its limit that the kernel used = 0.3908
kernel error, worst expert = 0.002491
formats, share of the error limit that the worst timed call used = 0.6268
formats, bf16, T = 16 = 192.8 µs
formats, fp8-block, T = 16 = 113 µs
formats, fp8-channel, T = 16 = 115.4 µs
formats, fp8-tensor, T = 16 = 115 µs
formats, int8, T = 16 = 123.7 µs
formats, int4, T = 16 = 77.01 µs
formats, nvfp4, T = 16 = 79.94 µs
formats, mxfp4, T = 16 = 78.4 µs
to run it again: labkit run 03_error_histograms</system-out>
    </testcase>
    <testcase classname="labkit" name="04_latency" time="52.051">
      <system-out>eager, share of the error limit that the worst timed call used = 0.4786
eager, labkit bf16, T = 16 = 245.8 µs
eager, labkit bf16, T = 704 = 449 µs
eager, labkit nvfp4, T = 16 = 129.3 µs
eager, labkit nvfp4, T = 704 = 253.8 µs
eager, transformers eager, T = 16 = 17,168 µs
eager, transformers eager, T = 704 = 32,268 µs
eager, transformers grouped_mm, T = 16 = 811.7 µs
eager, transformers grouped_mm, T = 704 = 1202 µs
latency, share of the error limit that the worst timed call used = 0.551
latency, bf16, T = 1 = 37.78 µs
latency, bf16, T = 8192 = 1180 µs
latency, fp8-block, T = 1 = 31.65 µs
latency, fp8-block, T = 8192 = 832.6 µs
latency, int4, T = 1 = 23.63 µs
latency, int4, T = 8192 = 1196 µs
latency, nvfp4, T = 1 = 23.6 µs
latency, nvfp4, T = 8192 = 1192 µs
routing, share of the error limit that the worst timed call used = 0.4873
routing, even, T = 16 = 259.4 µs
routing, even, T = 704 = 439 µs
routing, skewed by 1, T = 16 = 152.3 µs
routing, skewed by 1, T = 704 = 385.1 µs
routing, the router's own, T = 16 = 186 µs
routing, the router's own, T = 704 = 384.5 µs
to run it again: labkit run 04_latency</system-out>
    </testcase>
    <testcase classname="labkit" name="05_fp8_blocks" time="12.316">
      <system-out>error of a column outside the outlier's blocks = 0.02683
codes that differ from the reference's, per tensor = 0
codes that differ from the reference's, per token = 0
codes that differ from the reference's, groups of 128 = 0
quantizer, share of the error limit that the worst timed call used = 0
quantizer, per token, T = 16 = 2.237 µs
quantizer, per token, T = 8192 = 21.86 µs
quantizer, groups of 128, T = 16 = 2.163 µs
quantizer, groups of 128, T = 8192 = 22.77 µs
dense matmul, mean abs ratio = 0.0001762
dense matmul, share of the error limit that the worst timed call used = 0.2774
dense matmul, bf16, T = 16 = 11.27 µs
dense matmul, bf16, T = 8192 = 288.7 µs
dense matmul, fp8-block, T = 16 = 10.2 µs
dense matmul, fp8-block, T = 8192 = 205.1 µs
W8A8 kernel error, whole output = 0.002018
W8A8 kernel error, worst row = 0.02432
W8A8 kernel error, median row = 0.003097
W8A8 quantization error, median row = 0.06331
layer, share of the error limit that the worst timed call used = 0.551
layer, bf16, T = 16 = 192.7 µs
layer, bf16, T = 8192 = 1173 µs
layer, fp8-block, T = 16 = 114 µs
layer, fp8-block, T = 8192 = 831 µs
to run it again: labkit run 05_fp8_blocks</system-out>
    </testcase>
    <testcase classname="labkit" name="06_int4_int8" time="16.542">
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
layer, bf16, T = 16 = 192.9 µs
layer, bf16, T = 8192 = 1180 µs
layer, int8, groups of 128, T = 16 = 127 µs
layer, int8, groups of 128, T = 8192 = 1434 µs
layer, int4, groups of 128, T = 16 = 77.67 µs
layer, int4, groups of 128, T = 8192 = 1194 µs
layer, int4, groups of 32, T = 16 = 86.5 µs
layer, int4, groups of 32, T = 8192 = 1457 µs
layer, int4, groups of 128, act-order, T = 16 = 85.25 µs
layer, int4, groups of 128, act-order, T = 8192 = 2378 µs
routed GEMM, whole output = 0.002126
routed GEMM, worst row = 0.002428
routed GEMM summed over experts, mean abs ratio = 0.002111
routed GEMM, share of the error limit that the worst timed call used = 0.277
routed GEMM, bf16, T = 16 = 64.86 µs
routed GEMM, bf16, T = 704 = 136.7 µs
routed GEMM, int4, groups of 128, T = 16 = 25.17 µs
routed GEMM, int4, groups of 128, T = 704 = 76.19 µs
to run it again: labkit run 06_int4_int8</system-out>
    </testcase>
    <testcase classname="labkit" name="07_nvfp4_shared_expert" time="11.444">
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
latency, W4A16, T = 4 = 44.85 µs
latency, W4A16, T = 8192 = 1756 µs
latency, W4A4, T = 4 = 56.85 µs
latency, W4A4, T = 8192 = 1867 µs
to run it again: labkit run 07_nvfp4_shared_expert</system-out>
    </testcase>
    <testcase classname="labkit" name="08_layer_drift" time="14.377">
      <system-out>W4A16 kernel error, whole output = 0.002802
W4A16 kernel error, worst row = 0.002975
W4A4 kernel error, whole output = 0.002356
W4A4 kernel error, worst row = 0.005537
W4A4 kernel error, median row = 0.002345
non-finite values = 0
W4A4 local error, worst layer = 0.1634
W4A4 accumulated error, median row = 0.04444
latency, share of the error limit that the worst timed call used = 0.4767
latency, W4A16, T = 5 = 298.9 µs
latency, W4A16, T = 8192 = 11,025 µs
latency, W4A4, T = 5 = 311.1 µs
latency, W4A4, T = 8192 = 10,930 µs
skipped: The checkpoint comes quantized, so the drift from its original weights cannot be shown.
to run it again: labkit run 08_layer_drift</system-out>
    </testcase>
    <testcase classname="labkit" name="09_debug_a_kernel" time="25.342">
      <system-out>false alarms = 0
planted faults that were not named = 0
cases that catch the forgotten tile = 3
cases that the Triton kernel fails = 0
cases that your kernel fails = 0
to run it again: labkit run 09_debug_a_kernel</system-out>
    </testcase>
  </testsuite>
</testsuites>
