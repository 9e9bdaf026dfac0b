"""Merging and the reading of a trace, on figures written by hand."""

import pytest

from pipeline.models.scopes import Scope
from pipeline.profiling.ops.events import Detail, Event, Window
from pipeline.profiling.ops.merging import Merged
from pipeline.profiling.ops.torch_events import EventMaker
from pipeline.profiling.ops.torch_trace import read_steps


def step(conv_ms, relu_ms=None):
    events = [Event("conv", "Conv2d", "k", "integer", conv_ms)]
    return events + ([Event("relu", "ReLU", "k", "float", relu_ms)] if relu_ms else [])


def test_repeats_merge_into_totals_and_an_upper_control_limit():
    merged = Merged([Window([step(2, 3), step(4)], {}), Window([step(6)], {})])

    conv, relu = merged.layer_rows()

    assert [conv[name] for name in ("total_ms", "self_ms", "std_ms", "ucl_ms")] == [12, 4, 2, 10]
    assert (relu["self_ms"], relu["std_ms"]) == (1, pytest.approx(3**0.5))  # of 3, 0 and 0
    assert merged.role_shares() == {"integer": 0.8, "float": 0.2, "conversion": 0, "other": 0}
    assert [row["calls"] for row in merged.operator_rows()] == [1, pytest.approx(1 / 3)]


def span(category, name, start, length, thread=1, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {"cat": category, "name": name, "ts": start, "dur": length, "tid": thread, "args": args}


def allocation(moment, size, device_type):
    return span("cpu_instant_event", "[memory]", moment, 0, Bytes=size, Device_Type=device_type)


GPU_TRACE = [
    span("user_annotation", "step 0", 0, 10_000, mark=0),
    span("cpu_op", "aten::linear", 100, 300, External_id=1),
    span("cpu_op", "aten::addmm", 150, 200, External_id=2),
    allocation(160, 4096, device_type=1),
    allocation(170, 8, device_type=0),
    allocation(180, -512, device_type=1),
    span("cpu_op", "aten::relu", 500, 100, External_id=3),
    span("cuda_runtime", "cudaLaunchKernel", 520, 10, correlation=71),
    span("cuda_runtime", "cudaGraphLaunch", 700, 10, correlation=72),
    span("cpu_op", "AddmmBackward0", 800, 100, thread=2, External_id=4),
    # The product starts while the host is in the ReLU, and the rest run long after their launch.
    span("kernel", "gemm", 550, 4000, thread=7, External_id=2, correlation=70),
    span("kernel", "clamp", 4550, 500, thread=7, correlation=71),
    span("kernel", "replayed", 5050, 250, thread=7, correlation=72),
    span("gpu_memset", "Memset", 5300, 1000, thread=7, External_id=4, correlation=73),
]


def test_device_time_goes_to_the_operator_that_launched_it_and_the_rest_is_idle():
    maker = EventMaker(Detail(memory=True), on_gpu=True)
    [only] = read_steps({"traceEvents": GPU_TRACE}, on_gpu=True)

    described = ((maker.describe(Scope("a"), c.op), c) for c in only.calls)
    events = [event for pair in described for event in maker.measured(*pair)]
    idle = maker.remainder("a", only.mark.host_ns, events)

    assert [(e.kernel, e.self_ms, e.host_ms, e.allocated_bytes) for e in events] == [
        ("aten::linear", 4, 0.3, 4096),
        ("aten::relu", 0.5, 0.1, 0),
        ("<launched outside torch>", 0.25, 0, 0),
        ("AddmmBackward0", 1, 0.1, 0),
    ]
    assert (idle.self_ms, idle.host_ms) == (4.25, 9.5)


def test_a_conversion_inside_a_kernel_is_counted_once():
    trace = [
        span("user_annotation", "step 0", 0, 5000, mark=0),
        span("cpu_op", "quantized::conv2d_dynamic", 1000, 3000),
        span("cpu_op", "aten::quantize_per_tensor", 1000, 500),
        span("cpu_op", "aten::empty", 2000, 250),
        span("cpu_op", "aten::dequantize", 3000, 1000),
    ]
    maker = EventMaker(Detail(), on_gpu=False)
    [call] = read_steps({"traceEvents": trace}, on_gpu=False)[0].calls

    events = maker.measured(maker.describe(Scope("a"), call.op), call)

    assert [(e.role, e.self_ms) for e in events] == [
        ("integer", 1.5),
        ("conversion", 0.5),
        ("conversion", 1),
    ]
