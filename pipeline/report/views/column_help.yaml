# The page shows these texts as tooltips, and the reference prints the first two parts.
# Leave off the final full stop. Quote a text that starts with a backtick or holds a colon.
columns:
  accelerated_macs: The multiply-accumulates that would run on the accelerator
  accuracy: Share of predictions that match the labels
  accuracy_drop: The reference's accuracy minus this model's
  accuracy_drop_high: &high Upper end of the 95% confidence interval
  accuracy_drop_low: &low Lower end of the 95% confidence interval
  accuracy_high: *high
  accuracy_kappa: Cohen's kappa against the labels. 0 is chance, and 1 is perfect
  accuracy_low: *low
  activation_bytes: &activations Peak memory of layer outputs and scratch buffers in one call
  added_boxes: Detections that the reference does not have
  added_errors: The model's word errors against the label, minus the reference's
  agreement: Share of predictions that match the reference's
  agreement_high: *high
  agreement_kappa: Cohen's kappa against the reference. A model that always gives the same answer scores 0
  agreement_low: *low
  allocated_bytes: Memory allocated in one profiled call, including what was freed again
  alone_poor_sample_sqnr_db: The 10th percentile of the samples' SQNR at batch size 1
  alone_sqnr_db: The output's SQNR at batch size 1
  assumed: Whether the data type is a guess at what the target's compiler would choose
  axis: The axis of per-channel quantization
  balanced_after_db: The whole model's balanced SQNR with the remedy applied
  balanced_gain_db: How much the remedy raises the whole model's balanced SQNR
  balanced_share: This layer's share of the balanced squared error of all layers
  balanced_sqnr_db: SQNR after small outputs, channels and samples are scaled up, so that large values cannot hide their error
  batch_size: &batch Samples in one call
  bits: Bits per stored weight
  block_size: How many weights share a scale
  boundary_bytes: Bytes that enter and leave the accelerator's partitions for one batch
  bytes: The tensor's size for one batch
  bytes_in: Bytes that enter the partition for one batch
  bytes_out: Bytes that leave the partition for one batch
  cache_bytes: Size of the KV cache at this context length, for the whole batch
  calibrated: Whether the quantizer has seen calibration data
  call: Which call of the layer this is, counted from 0
  calls: Calls in one forward pass
  cause: A short code for the reason
  causes: Why this quantized layer does not run in an integer kernel
  changed: Share of the integer outputs that change when only this layer is quantized
  changed_after: Share of the integer outputs that differ from the float model's, with the override
  changed_before: Share of the integer outputs that differ from the float model's, without the override
  changed_predictions: The sample's predictions that differ from the reference's
  changed_share: Share of an integer output's values that differ, not counting those that are 0 in both models
  changed_words: Words of the reference's transcript that were replaced, dropped or added
  changes: How the trial's recipe differs from the starting recipe
  channel: The channel's index, counted from 0
  channel_axis: The axis that holds the channels
  channel_max: The maximum of each channel
  channel_min: The minimum of each channel
  chosen: Whether this is the model that was saved
  clipped: Share of values more than half a step outside the quantizer's range
  clipping_sqnr_db: The SQNR if clipping were the only error
  common_reference: The first deployed model of the timing, against which different runtimes are compared
  common_speedup: The common reference's median time divided by this model's
  common_speedup_high: *high
  common_speedup_low: *low
  common_text: The text that both models generated before they first differ
  content: What the file holds
  context_length: Tokens in the prompt, and in the KV cache after the decode step
  conversion_ms: The part of `self_ms` spent quantizing and dequantizing
  conversion_share: &conversions Share of the time spent quantizing and dequantizing
  conversions: The quantizing, rescaling and layout changes that this layer needs
  cosine: Cosine similarity of the two flattened tensors. It ignores a difference in scale
  count: Number of finite values, over all samples
  covers: The float model's layers that this row includes
  cuda_graph: Whether the time is that of replaying a captured CUDA graph
  decode_tokens_per_s: &decode Tokens generated per second, over the whole batch
  default_peak_bytes: Peak memory of a default session, including its memory arena. For torch it equals `peak_bytes`
  detection_agreement: F1 of the model's detections against the reference's, at IoU 0.5
  detections: The model's boxes that reach the score threshold
  device: The device that ran the model
  differing_share: Share of values more than half a step from the simulation's
  dims: The tensor's shape for one batch
  direction: Whether the tensor enters the partition or leaves it
  drift_db: The simulation's SQNR against itself when 1% of its first quantized tensor moves by one step. It shows how rounding differences grow
  drop: How much worse the model scores than the reference. Negative when it is better
  drop_high: Upper end of the paired 95% confidence interval
  drop_low: Lower end of the paired 95% confidence interval
  dtype: The tensor's data type
  dynamic: Whether the quantizer computes its range for each batch
  endless_transcripts: Clips on which this model's decoding had to be cut off, while the reference's finished
  entity_agreement: F1 of the model's whole entities against the reference's
  entity_f1: F1 of whole entities against the labels. Both the words and the type must match
  error_share: This row's share of the squared error at the output
  evidence: The measurements that point to the cause
  exact: Whether the row was measured. Otherwise it is estimated from gradients
  f1: F1 against the labels, averaged over the classes
  failed: Whether the attempt failed. Otherwise it was skipped
  figure: The column that could not be measured
  file: The file's name
  file_bytes: &disk The model's size on disk, including external weight files
  first_call_ms: Time of the first call, including any compilation. The other figures leave it out
  first_difference: How many tokens both models generated identically. Empty if they never differ
  first_layer: The partition's first layer, in execution order
  first_token_ms: Median time to the first token, which is the prefill
  float_kind: Why this layer of a quantized model stayed in float
  float_share: &float Share of the time spent in float kernels
  flops: Twice the multiply-accumulates of convolutions and matrix products, in one call
  foreground_agreement: F1 against the reference's pixel classes, leaving out its most common class
  form: Whether the model is a torch module, an exported graph or a runtime's file
  fps: Samples per second, from the median time
  fusable: Whether these layers can be fused without changing the result
  fused: Whether these layers are fused already
  gain_db: &gain How much the override raises the whole model's output SQNR, in simulation
  gain_is_estimate: Whether the real gain may differ, because quantizing again can change other layers too
  goal: The option that sets the goal
  hardware: The processor or GPU that ran the model
  high: *high
  higher_is_better: Whether a higher value of the metric is better
  histogram: Counts in equal bins from `histogram_low` to `histogram_high`, drawn on a log scale
  histogram_high: Where the histogram's last bin ends
  histogram_low: Where the histogram's first bin begins
  host_ms: CPU time spent launching the GPU kernels
  index: The sample's position in the whole data source
  input_bytes: Size of the input tensors
  input_shapes: The input shapes that the analysis used
  inputs: The rows whose outputs this layer reads, counted from 0
  integer: Whether the kernel computes on integers
  integer_share: &integer Share of the time spent in kernels that compute on quantized values
  iqr_ms: Interquartile range of the call times
  is_reshape: Whether the layer only rearranges or casts values
  isolated: Whether the model was measured in a separate process
  keeps_output: Whether the fused output matches the unfused one, to at least 60 dB
  kept_detections: The reference's detections that this model has too
  kernel: The kernel that the runtime really runs
  kl: KL divergence of the softmax over the channel axis
  kl_p99: The 99th percentile of the tokens' KL divergence
  l1: Mean absolute error
  last_layer: The partition's last layer, in execution order
  layer: The module's path in the float model. A fused group is named after its last layer
  layers: The layers that this row is about
  layers_at_8_bits: How many weight tensors have 8 bits. The others have 4
  layers_checked: Layers that were compared with the simulation, each on its real input
  lengths: How many sequence lengths the exponents were fitted to
  live_bytes: Memory in use when this layer ends, not counting weights and the input batch
  load_ms: Time to start the session, or to read the saved model and move it to the device
  local_channel_sqnr_db: The layer's local SQNR in its median channel
  local_max_steps: The largest error that this layer adds, in quantization steps
  local_samples: Samples that the local figures cover. If fewer than all, the figures are estimates
  local_sqnr_db: SQNR of this layer alone, when both models give it the same input
  local_state: Why the local figures are empty, if they are
  lost_boxes: The reference's detections that the model does not have
  lost_classes: Classes that the reference predicts at least 20 times, and this model misses in over half of those
  lost_predictions: The sample's predictions that the reference gets right and this model gets wrong
  low: *low
  mac_share: Share of the model's multiply-accumulates
  macs: Multiply-accumulates of convolutions and matrix products, for one batch
  map: COCO's mean average precision against the labels, over IoU 0.5 to 0.95
  max: The largest finite value
  max_abs_error: Largest absolute error
  max_steps: Largest error, in steps of this model's quantizer
  mean: The mean of the finite values
  mean_ms: Mean time for a batch
  median_ms: &median Median time for a batch. For a language model, the time of one decode step
  memory_exponent: &memory Activation memory grows as the sequence length to this power. 1 is linear, and 2 is quadratic
  met: Whether the saved model meets the goal
  method: How the figure was obtained
  methods: The algorithms that beat round-to-nearest in this layer
  metric: The value of your metric when only this part is quantized
  min: The smallest finite value
  min_ms: The shortest time for a batch
  miou: Intersection over union with the labelled masks, averaged over the classes
  mismatch: Whether the layer differs from the simulation, on the same input, by more than rounding explains
  mismatched_layers: Layers that differ from the simulation by more than rounding explains
  mismatches: How many integer values differ
  model: The id of the stage that made the model, or the name that you gave it
  ms: The time of one call
  mse: Mean squared error
  name: The name that the model itself uses
  nan_values: How many of this model's values are NaN
  neighbour_overlap: Share of a sample's 5 nearest neighbours that both models find
  neighbour_pool: How many distinct samples were searched for neighbours
  no_layer_share: Share of the time that belongs to no layer
  node: The node's name in the runtime's graph
  noise: Why this timing cannot be trusted. Empty if no noise was seen
  nonfinite: Values left out because they are NaN or infinite, in either model
  on_frontier: &frontier Whether no other trial was shown to have less error at the same or a higher speed. A noisy timing shows nothing
  on_target: Whether every layer stayed on the accelerator, with no more partitions than at the start
  op: The operator, or the type of the layer
  ops: The ONNX operators in this row
  origin: The layer that produced this input, or the weight's full name
  other_cores: Cores that other programs kept busy during the timing
  other_kernels: The layer's other kernels, such as the Add of a bias
  other_share: &other Share of the time spent moving data or between kernels
  other_side: Where the tensor comes from, or goes to
  output: Which output, if there are several
  output_bytes: Size of the layer's output
  output_cosine: Cosine similarity of the two flattened outputs, before pooling
  overflows: Whether the kernel overflows on this processor, so that its error exceeds rounding
  override: An entry to add to the recipe's `overrides`
  override_text: The override, ready to paste into YAML or the command line
  p90_ms: The 90th percentile of the call times
  p99_ms: The 99th percentile of the call times
  parameters: Number of weight and bias values
  part: Whether the row is about the layer's inputs, outputs or weights
  partition: A piece of the graph that the accelerator runs without returning to the CPU
  partitions: Pieces of the graph that the accelerator runs without returning to the CPU. 1 is best
  partitions_left: Partitions that remain after this replacement and those above it
  partitions_saved: Partitions that this replacement removes
  pattern: The sequence of layer types
  peak_bytes: Peak memory of weights, inputs and activations, with the memory arena off
  peak_channel: The channel with the largest values
  peak_ratio: The largest channel's peak divided by the 90th percentile of the other channels' peaks
  peak_weight: The largest magnitude among the int8 weights
  pearson: Linear correlation of the predictions with the labels
  perplexity: The exponential of the mean cross-entropy of the next token. Lower is better
  pool_size: How many different batches the timed calls rotate through
  poor_sample_sqnr_db: The 10th percentile of the samples' SQNR
  position: The layer's position among the ranked layers, in execution order
  precision: Whether the model is float, simulates quantization or is really quantized
  predicted_kl: KL divergence estimated from gradients, with one layer quantized, or summed over all layers
  predicted_kl_4_bits: The estimated KL divergence if the layer had 4 bits
  predicted_kl_nearest: The estimated KL divergence with round-to-nearest, which shows what the algorithms gain
  predicted_noise: The estimated squared error at the output, as a share of the output's energy
  predicted_noise_4_bits: The estimated squared error if the layer had 4 bits
  predicted_noise_nearest: The estimated squared error with round-to-nearest
  prefill_noise: Why the prefill's timing cannot be trusted
  prefill_runs: How many prefills were timed
  prefill_speedup: The reference's median prefill time divided by this model's
  prefill_speedup_high: *high
  prefill_speedup_low: *low
  prefill_tokens_per_s: &prefill Prompt tokens processed per second, over the whole batch
  prefill_verdict: The `verdict` for the prefill
  process_peak_bytes: Peak resident memory of a process that only loads the model and generates text
  prompt: The built-in prompt that the model was given
  provider: The execution provider or delegate that ran the model
  provider_share: Share of the graph's nodes that the provider ran
  quant_max: The largest integer that the quantizer uses
  quant_min: The smallest integer that the quantizer uses
  range_max: The largest value that the quantizer can represent
  range_min: The smallest value that the quantizer can represent
  range_used: Share of the quantizer's range that the values span
  reached: The value that the saved model reached
  reason: Why a figure is empty, or an explanation of the row
  recipe: The trial's whole recipe
  reference: The model that this one is compared with
  reference_boxes: The reference's detections
  reference_detections: The reference's boxes that reach the score threshold
  reference_text: The text that the reference generated
  reference_token: The reference's token where the two texts first differ
  reference_value: The reference's value of the metric
  reference_words: The words of the reference's transcript
  remedy: What to change, in terms that apply to any quantization tool
  resident_bytes: How far the process's resident memory rose. It is a cross-check of `activation_bytes`
  rmse: Root mean squared error against the labels. Lower is better
  role: Whether the kernel computes on integers or floats, converts between them, or does neither
  round: The round of the timing. Models take turns, so that noise affects them equally
  ruined: The outputs, channels or samples that fall under 6 dB when only this part is quantized
  ruined_channels: Channels under 6 dB that are also far worse than the whole output
  ruined_samples: How many samples have an SQNR under 6 dB
  runs: How many calls were timed
  runtime: The runtime that ran the model
  sample_ms: Median time for a batch, divided by the batch size
  samples: How many samples the figures cover
  saturated: Share of values that are quantized to a non-zero end of the range
  scale: The step size of this model's quantizer. With several scales, the largest
  scales: The scale of each channel
  scored: Whether the task's metrics are computed from this output
  self_ms: Mean time in one call of the model, under the profiler
  sequence_length: &length The length of the input sequence
  shape: The shape with all samples in one batch. An axis that varies is null
  shapes: The shapes of the kernel's inputs
  share: This row's share of the total time
  shared_with: The other layers that use this tensor, which is stored once
  simulated: Whether quantization is only simulated in float. If so, the time is not int8 speed
  size_bytes: &tensors Size of the stored tensors, at their stored precision
  skipped_labels: Labels left out of the accuracy because they are negative or equal `ignore_label`
  source: The line of the model's code that makes the call
  spearman: Rank correlation of the pairs' cosine similarities with their labels
  speed_cost: How the override affects speed. This is not timed
  speedup: The reference's median time divided by this model's. Above 1 is faster
  speedup_high: *high
  speedup_low: *low
  sqnr_after_db: The whole model's output SQNR with the override
  sqnr_db: Signal-to-quantization-noise ratio, in dB. Higher is better, and each 6 dB halves the error
  state: Why figures are empty, if they are (`identical`, `zero_reference`, `nonfinite` or `not_measured`), or else `ok`
  std_ms: Standard deviation of the time, over the calls of the model
  step: The order in which to replace the operators
  steps: How many calls were profiled, each on one batch
  sync: Whether the timer waits for the GPU after each call, or at the end of a round
  tag_agreement: F1 of the model's tags against the reference's
  tensor: The tensor's name in the ONNX graph
  text: The text that the model generated
  threads: Threads that one call may use
  time_exponent: &time Time grows as the sequence length to this power. 1 is linear, and 2 is quadratic
  timer: The clock that was used
  together: Whether some of these operators must be replaced together to save a partition
  token: The model's token where the two texts first differ
  tokens: How many tokens were scored
  total_ms: Total time over all profiled calls
  transcript_wer: Word error rate against the reference's transcripts. Lower is better
  trial: One recipe that the search tried
  type: The layer's class in the float model
  ucl_ms: Upper control limit, which is the mean plus three standard deviations
  value: The model's value of the metric
  var: The variance of the finite values
  variation_sqnr_db: The lowest SQNR of any channel after its mean is subtracted from the signal
  vector_sqnr_db: SQNR of the pooled vectors, where the signal is their spread about the reference's mean
  verdict: A model is faster or slower only if the interval excludes 1 and the times differ by at least 5%
  wanted: The value that the goal asks for
  weight: The name of the quantized weight tensor
  weight_bytes: Memory taken by the weights. A shared tensor counts once
  wer: Word error rate against the labels. Lower is better
  worst_channel: The channel with the lowest SQNR, among those that carry signal
  worst_channel_sqnr_db: The SQNR of the worst channel
  worst_exact: The exact result where the kernel's error is largest
  worst_kl: The largest KL divergence of any token in the sample
  worst_position: The position of the token with the largest KL divergence, counted from 0
  worst_real: The kernel's result where its error is largest
  worst_sample: The index of the sample with the lowest SQNR
  worst_sample_sqnr_db: The SQNR of the worst sample
  wrong_share: Share of values that differ from the exact result by more than rounding
  zero_point: The integer that represents zero
  zero_points: The zero point of each channel

# What a column means in the tables of one kind of stage, where that differs from the above.
stages:
  deploy_device:
    device: Where the layer would run on the target. If it comes from the target's rules, it is an estimate
    layers: The layers in this row, or their number
  evaluate:
    cosine: &cosine Cosine similarity with the reference's output. For embeddings, the mean over the pooled vectors
    file: The file that the sample was read from
    metric: The name of the metric
    sqnr_db: SQNR of the model's output against the reference's, in dB
  kernels:
    bytes_share: These layers' share of the bytes that the file stores
    count: Number of layer calls
    kind: Why these layers stayed in float
    operators: The operators of these layers
    sqnr_db: SQNR of the real result against the exact or simulated one, in dB
    stored_bytes: Size of the tensors that the file stores for the layer
    time_reason: Why the time was not measured
    time_share: These layers' share of the time, in a few profiled calls
  sensitivity:
    error_share: This row's share of the KL divergence, or squared error, summed over all rows
    file: The file that the sample was read from
    kl: &alone The model's measured KL divergence when only this layer is quantized
    part: Whether the layer's activations, its weights or both were quantized
    sqnr_db: The output's SQNR when only this part is quantized, or for this sample
  sweep:
    findings: The codes of the warnings and errors about this model or its job
    host: The machine that ran the job
    integer_kernels: Quantized layers that run in integer kernels
    job: The job's number. Its value of each swept key is in `sweep.KEY`
    processor: The processor of the job's host
    quality_reference: The model that quality is compared with
    quality_state: Why the quality figures are empty, if they are
    quantized_layers: How many layers are quantized
    stage: The stage that timed the model
    status: How the job ended
    target: The chip that placement was estimated for

# The headings of the summary tables at the top of a report.
headings:
  (95%): The 95% confidence interval of the figure to the left
  95% interval: The 95% confidence interval of the speed-up
  KL alone: *alone
  MACs accelerated: Share of the multiply-accumulates that would run on the accelerator
  SQNR dB: Signal-to-quantization-noise ratio of the output. Higher is better, and each 6 dB halves the error
  activations: *activations
  alone dB: The output's SQNR when only this layer is quantized
  batch: *batch
  change (95%): The score minus the reference's, with the paired 95% confidence interval
  conversions: *conversions
  cosine: *cosine
  costliest layer: The layer that takes the most time, with its share of the total
  decision: Whether to ship the model, check it or reject it. The job's page says why
  made as: A simulation imitates quantization in float. An intermediate model is only a step on the way
  decode tokens/s: *decode
  estimate: The figure as estimated from gradients
  findings: The job's warnings and errors
  float: *float
  frontier: *frontier
  gain dB: *gain
  host: The machine that ran the job
  integer: *integer
  integer kernels: Quantized layers that the runtime computes on integers
  job: The job's number in the sweep
  layer: The module's path in the float model
  length: *length
  median ms: *median
  memory exponent: *memory
  on disk: *disk
  other: *other
  peak memory: Peak memory of a default session. For a language model, that of the whole process
  prefill tokens/s: *prefill
  reason: Why the job failed or has no figures
  share of all: This layer's share of the error of all layers
  speed-up: The other model's median time divided by this model's. Above 1 is faster
  stage: The stage that timed the model
  status: How the job ended. Skipped means that its device or runtime is absent, so some stages did not run
  tensors: *tensors
  time exponent: *time
  vs baseline (95%): The baseline's median time divided by this model's, with the 95% confidence interval
  vs own: The speed-up over the float model on the same runtime
