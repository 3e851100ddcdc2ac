<?xml version="1.0" encoding="utf-8"?>
<testsuites>
  <testsuite name="labkit" timestamp="2026-12-31T12:10:44" time="96.713" tests="9" failures="0" errors="0" skipped="0">
    <testcase classname="labkit" name="01_load_weights" time="7.217">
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
    <testcase classname="labkit" name="02_fused_moe" time="12.031">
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
    <testcase classname="labkit" name="03_error_histograms" time="9.986">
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
formats, bf16, T = 16 = 37.87 µs
formats, fp8-block, T = 16 = 27.04 µs
formats, fp8-channel, T = 16 = 26.65 µs
formats, fp8-tensor, T = 16 = 26.52 µs
formats, int8, T = 16 = 27.53 µs
formats, int4, T = 16 = 21.42 µs
formats, nvfp4, T = 16 = 23.48 µs
formats, mxfp4, T = 16 = 22.68 µs
bf16, median per-token error = 0
bf16, bits per weight = 16
fp8-block, median per-token error = 0.05135
fp8-block, bits per weight = 8.002
fp8-channel, median per-token error = 0.05254
fp8-channel, bits per weight = 8.062
fp8-tensor, median per-token error = 0.0528
fp8-tensor, bits per weight = 8
int8, median per-token error = 0.01031
int8, bits per weight = 8.125
int4, median per-token error = 0.1768
int4, bits per weight = 4.125
nvfp4, median per-token error = 0.1377
nvfp4, bits per weight = 4.5
mxfp4, median per-token error = 0.1712
mxfp4, bits per weight = 4.25
to run it again: labkit run 03_error_histograms -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="04_latency" time="18.034">
      <system-out>parameter model = 'ibm-granite/granite-3.1-1b-a400m-instruct'
parameter layer = 5
parameter inputs = 'real-activations.safetensors'
eager, share of the error limit that the worst timed call used = 0.5768
eager, labkit bf16, T = 16 = 89.65 µs
eager, labkit bf16, T = 704 = 127.6 µs
eager, labkit nvfp4, T = 16 = 76.12 µs
eager, labkit nvfp4, T = 704 = 123 µs
eager, transformers eager, T = 16 = 8323 µs
eager, transformers eager, T = 704 = 9063 µs
eager, transformers grouped_mm, T = 16 = 740.6 µs
eager, transformers grouped_mm, T = 704 = 803.4 µs
latency, share of the error limit that the worst timed call used = 0.5768
latency, bf16, T = 1 = 14.26 µs
latency, bf16, T = 8192 = 404.5 µs
latency, fp8-block, T = 1 = 10.79 µs
latency, fp8-block, T = 8192 = 335.7 µs
latency, int4, T = 1 = 10.49 µs
latency, int4, T = 8192 = 405.1 µs
latency, nvfp4, T = 1 = 11.03 µs
latency, nvfp4, T = 8192 = 423.5 µs
fastest format over its roofline bound, T = 1 = 4.931
fastest format over its roofline bound, T = 8192 = 2.367
routing, share of the error limit that the worst timed call used = 0.7617
routing, even, T = 16 = 38.71 µs
routing, even, T = 704 = 71.92 µs
routing, skewed by 1, T = 16 = 29.56 µs
routing, skewed by 1, T = 704 = 67.74 µs
routing, the router's own, T = 16 = 35.32 µs
routing, the router's own, T = 704 = 70.9 µs
to run it again: labkit run 04_latency -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="05_fp8_blocks" time="9.261">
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
quantizer, per token, T = 16 = 1.661 µs
quantizer, per token, T = 8192 = 11.25 µs
quantizer, groups of 128, T = 16 = 1.562 µs
quantizer, groups of 128, T = 8192 = 11.37 µs
dense matmul, mean abs ratio = 0.000121
dense matmul, share of the error limit that the worst timed call used = 0.2779
dense matmul, bf16, T = 16 = 5.667 µs
dense matmul, bf16, T = 8192 = 107.2 µs
dense matmul, fp8-block, T = 16 = 4.838 µs
dense matmul, fp8-block, T = 8192 = 87.99 µs
W8A8 kernel error, whole output = 0.000815
W8A8 kernel error, worst row = 0.01419
W8A8 kernel error, median row = 0.002933
W8A8 kernel error, median per-token error = 0.002933
W8A8 quantization error with one scale, median row = 0.0528
W8A8 quantization error, median row = 0.05135
layer, share of the error limit that the worst timed call used = 0.5768
layer, bf16, T = 16 = 37.96 µs
layer, bf16, T = 8192 = 402.1 µs
layer, fp8-block, T = 16 = 27.23 µs
layer, fp8-block, T = 8192 = 334.5 µs
to run it again: labkit run 05_fp8_blocks -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="06_int4_int8" time="10.899">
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
layer, bf16, T = 16 = 37.87 µs
layer, bf16, T = 8192 = 403.8 µs
layer, int8, groups of 128, T = 16 = 27.41 µs
layer, int8, groups of 128, T = 8192 = 501.8 µs
layer, int4, groups of 128, T = 16 = 21.31 µs
layer, int4, groups of 128, T = 8192 = 405.4 µs
layer, int4, groups of 32, T = 16 = 23.59 µs
layer, int4, groups of 32, T = 8192 = 436.7 µs
layer, int4, groups of 128, act-order, T = 16 = 29.88 µs
layer, int4, groups of 128, act-order, T = 8192 = 952.7 µs
routed GEMM, whole output = 0.001964
routed GEMM, worst row = 0.002473
routed GEMM summed over experts, mean abs ratio = 0.001413
routed GEMM, share of the error limit that the worst timed call used = 0.2772
routed GEMM, bf16, T = 16 = 15.31 µs
routed GEMM, bf16, T = 704 = 31.45 µs
routed GEMM, int4, groups of 128, T = 16 = 8.694 µs
routed GEMM, int4, groups of 128, T = 704 = 28.26 µs
to run it again: labkit run 06_int4_int8 -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="07_nvfp4_shared_expert" time="7.674">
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
latency, W4A16, T = 4 = 11.73 µs
latency, W4A16, T = 8192 = 110.2 µs
latency, W4A4, T = 4 = 14.36 µs
latency, W4A4, T = 8192 = 132.9 µs
skipped: This layer has no shared expert, so routed expert 0 stands in, on every token.
skipped: The checkpoint has no static NVFP4 activation scales.
to run it again: labkit run 07_nvfp4_shared_expert -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="08_layer_drift" time="9.335">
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
latency, W4A16, T = 5 = 20.45 µs
latency, W4A16, T = 8192 = 433.9 µs
latency, W4A4, T = 5 = 22.94 µs
latency, W4A4, T = 8192 = 527.7 µs
to run it again: labkit run 08_layer_drift -p model ibm-granite/granite-3.1-1b-a400m-instruct -p layer 5 -p inputs real-activations.safetensors</system-out>
    </testcase>
    <testcase classname="labkit" name="09_debug_a_kernel" time="12.276">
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
