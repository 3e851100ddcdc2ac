<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="labkit" timestamp="2026-12-31T11:38:02" time="84.730" tests="9" failures="0" errors="0" skipped="0">
    <testcase classname="labkit" name="01_load_weights" time="5.857">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
findings that would break a run = 0
parts that the check-up could not check = 0
NVFP4 bits per weight = 4.5
size of the layer as stored = 100.7 MB
size of the layer in NVFP4 = 28.38 MB
bytes changed by saving and loading = 0
weights of the block that differ when decoded by hand = 0
NVFP4 weight error, worst matrix of expert 0 = 0.0951
planted defects that were missed = 0
to run it again: labkit run 01_load_weights -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="02_fused_moe" time="9.763">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
share of tokens routed unlike the reference = 0
routing weights, median row = 5.584e-07
busiest expert over the mean = 3.898
bf16, whole output = 0.003461
bf16, worst row = 0.003967
bf16, median per-token error = 0.002719
nvfp4, whole output = 0.0007244
nvfp4, worst row = 0.003627
nvfp4, median per-token error = 0.00272
values that differ in a second call = 0
whole layer, whole output = 0.003461
whole layer, worst row = 0.003967
reference against transformers = 9.829e-10
to run it again: labkit run 02_fused_moe -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="03_error_histograms" time="8.679">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
kernel error, whole output = 0.0007244
kernel error, worst row = 0.003627
kernel error, median per-token error = 0.00272
quantization error, median row = 0.1377
error budget, share of its limit that the kernel used = 0.3788
kernel error, worst expert = 0.002362
formats, share of the error limit that the worst timed call used = 0.4846
formats, bf16, T = 16 = 28.88 µs
formats, fp8-block, T = 16 = 23.06 µs
formats, fp8-channel, T = 16 = 22.12 µs
formats, fp8-tensor, T = 16 = 22.23 µs
formats, int8, T = 16 = 24.02 µs
formats, int4, T = 16 = 19.39 µs
formats, nvfp4, T = 16 = 21.2 µs
formats, mxfp4, T = 16 = 20.62 µs
bf16, median per-token error = 0
bf16, bits per weight = 16
fp8-block, median per-token error = 0.05135
fp8-block, bits per weight = 8.002
fp8-channel, median per-token error = 0.05254
fp8-channel, bits per weight = 8.062
fp8-tensor, median per-token error = 0.0528
fp8-tensor, bits per weight = 8
int8, median per-token error = 0.01031
int8, bits per weight = 8.25
int4, median per-token error = 0.1768
int4, bits per weight = 4.125
nvfp4, median per-token error = 0.1377
nvfp4, bits per weight = 4.5
mxfp4, median per-token error = 0.1712
mxfp4, bits per weight = 4.5
to run it again: labkit run 03_error_histograms -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="04_latency" time="16.034">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
eager, share of the error limit that the worst timed call used = 0.5768
eager, labkit bf16, T = 16 = 81.98 µs
eager, labkit bf16, T = 704 = 117 µs
eager, labkit nvfp4, T = 16 = 65.56 µs
eager, labkit nvfp4, T = 704 = 115.3 µs
eager, transformers eager, T = 16 = 6624 µs
eager, transformers eager, T = 704 = 7641 µs
eager, transformers grouped_mm, T = 16 = 616.5 µs
eager, transformers grouped_mm, T = 704 = 676.7 µs
latency, share of the error limit that the worst timed call used = 0.5768
latency, bf16, T = 1 = 12.15 µs
latency, bf16, T = 8192 = 387.1 µs
latency, fp8-block, T = 1 = 9.917 µs
latency, fp8-block, T = 8192 = 315.8 µs
latency, int4, T = 1 = 10.3 µs
latency, int4, T = 8192 = 396.8 µs
latency, nvfp4, T = 1 = 10.9 µs
latency, nvfp4, T = 8192 = 413.4 µs
fastest format over its roofline bound, T = 1 = 3.412
fastest format over its roofline bound, T = 8192 = 2.211
routing, share of the error limit that the worst timed call used = 0.7617
routing, even, T = 16 = 28.71 µs
routing, even, T = 704 = 65.74 µs
routing, skewed by 1, T = 16 = 22.05 µs
routing, skewed by 1, T = 704 = 63.68 µs
routing, the router's own, T = 16 = 26.07 µs
routing, the router's own, T = 704 = 65.21 µs
to run it again: labkit run 04_latency -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="05_fp8_blocks" time="8.141">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
fp8-tensor, error of a column beside an outlier of 10,000,000 = 1
fp8-block, error of a column beside an outlier of 10,000,000 = 0.02628
error of a column outside the outlier's blocks = 0.02628
codes that differ from the reference's, per tensor = 0
codes that differ from the reference's, per token = 0
codes that differ from the reference's, groups of 128 = 0
quantizer, share of the error limit that the worst timed call used = 0
quantizer, per token, T = 16 = 1.6 µs
quantizer, per token, T = 8192 = 8.96 µs
quantizer, groups of 128, T = 16 = 1.504 µs
quantizer, groups of 128, T = 8192 = 8.96 µs
dense matmul, mean abs ratio = 0.000121
dense matmul, share of the error limit that the worst timed call used = 0.2779
dense matmul, bf16, T = 16 = 4.986 µs
dense matmul, bf16, T = 8192 = 104.9 µs
dense matmul, fp8-block, T = 16 = 4.554 µs
dense matmul, fp8-block, T = 8192 = 83.24 µs
W8A8 kernel error, whole output = 0.000815
W8A8 kernel error, worst row = 0.01419
W8A8 kernel error, median row = 0.002933
W8A8 kernel error, median per-token error = 0.002933
W8A8 quantization error with one scale, median row = 0.0528
W8A8 quantization error, median row = 0.05135
layer, share of the error limit that the worst timed call used = 0.5768
layer, bf16, T = 16 = 29.17 µs
layer, bf16, T = 8192 = 387.7 µs
layer, fp8-block, T = 16 = 22.5 µs
layer, fp8-block, T = 8192 = 319 µs
to run it again: labkit run 05_fp8_blocks -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="06_int4_int8" time="9.658">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
int4 quantization error, median row = 0.1768
int8 quantization error, median row = 0.01031
int4 quantization error, groups of 32, median row = 0.1452
int4 quantization error, whole rows, median row = 0.221
int4 error over int8 error = 17.15
int4 quantization error, zero points, median row = 0.157
int4 quantization error, act-order, median row = 0.1694
int8, groups of 128, whole output = 0.0006509
int8, groups of 128, worst row = 0.004603
int4, groups of 128, whole output = 0.0003103
int4, groups of 128, worst row = 0.004201
int4, groups of 32, whole output = 0.00244
int4, groups of 32, worst row = 0.004596
int4, groups of 128, act-order, whole output = 0.0005884
int4, groups of 128, act-order, worst row = 0.00425
largest kernel error, median per-token error = 0.003652
layer, share of the error limit that the worst timed call used = 0.5768
layer, bf16, T = 16 = 28.77 µs
layer, bf16, T = 8192 = 389.3 µs
layer, int8, groups of 128, T = 16 = 24.15 µs
layer, int8, groups of 128, T = 8192 = 490.1 µs
layer, int4, groups of 128, T = 16 = 19.24 µs
layer, int4, groups of 128, T = 8192 = 396.5 µs
layer, int4, groups of 32, T = 16 = 25.35 µs
layer, int4, groups of 32, T = 8192 = 537.5 µs
layer, int4, groups of 128, act-order, T = 16 = 28.31 µs
layer, int4, groups of 128, act-order, T = 8192 = 932.3 µs
routed GEMM, whole output = 0.001964
routed GEMM, worst row = 0.002473
routed GEMM summed over experts, mean abs ratio = 0.001413
routed GEMM, share of the error limit that the worst timed call used = 0.2772
routed GEMM, bf16, T = 16 = 12.55 µs
routed GEMM, bf16, T = 704 = 28.92 µs
routed GEMM, int4, groups of 128, T = 16 = 8.314 µs
routed GEMM, int4, groups of 128, T = 704 = 27.15 µs
to run it again: labkit run 06_int4_int8 -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="07_nvfp4_shared_expert" time="6.444">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
W4A4 against W4A16, median row = 0.1652
W4A4 against W4A16, cosine = 0.9874
W4A4 calibrated on synthetic tokens, median row = 0.3797
W4A4 against W4A16, worst token = 0.2191
W4A4 calibrated on synthetic tokens, worst token = 0.8257
merging the global scales, median row = 0.01993
planted faults that pass a cosine of 0.98 = 4
planted faults that pass check = 0
W4A16, whole output = 0.002346
W4A16, worst row = 0.003039
W4A16, median per-token error = 0.002329
W4A4, whole output = 0.001659
W4A4, worst row = 0.001828
W4A4, median row = 0.001657
W4A4, median per-token error = 0.001657
W4A4 on four tokens, whole output = 0.001652
W4A4 on four tokens, worst row = 0.001694
latency, share of the error limit that the worst timed call used = 0.3961
latency, W4A16, T = 4 = 11.79 µs
latency, W4A16, T = 8192 = 110.5 µs
latency, W4A4, T = 4 = 14.12 µs
latency, W4A4, T = 8192 = 136 µs
skipped: This layer has no shared expert, so routed expert 0 stands in, on every token.
skipped: The checkpoint has no static NVFP4 activation scales.
to run it again: labkit run 07_nvfp4_shared_expert -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="08_layer_drift" time="7.955">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
W4A16 kernel error, whole output = 0.0007244
W4A16 kernel error, worst row = 0.003627
W4A4 kernel error, whole output = 0.001247
W4A4 kernel error, worst row = 0.00493
W4A4 kernel error, median row = 0.002266
non-finite values = 0
W4A4 local error, worst layer = 0.2112
W4A4 accumulated error, median row = 0.03566
W4A4 accumulated error after one layer, median row = 0.007796
W4A4 share of tokens rerouted in the last layer = 0.09233
W4A16, accumulated error, median row = 0.03068
W4A4, calibrated once, accumulated error, median row = 0.03581
latency, share of the error limit that the worst timed call used = 0.4255
latency, W4A16, T = 5 = 19.9 µs
latency, W4A16, T = 8192 = 416.8 µs
latency, W4A4, T = 5 = 22.78 µs
latency, W4A4, T = 8192 = 515 µs
to run it again: labkit run 08_layer_drift -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="09_debug_a_kernel" time="12.199">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
cases that your kernel fails = 0
false alarms = 0
planted faults that were not named = 0
planted bugs that got another step = 0
cases that catch the forgotten tile = 6
cases that the Triton kernel fails = 0
to run it again: labkit run 09_debug_a_kernel -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
  </testsuite>
</testsuites>
