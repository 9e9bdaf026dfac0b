"""What the manual of the first release shows keeps working."""

import pytest
import yaml

from tests.analysis.placement.graphs import deploy, devices, graph
from tests.helpers import findings

# The example in that release's manual, and more of what it allowed.
TARGET = """
name: tiny
source: the data sheet's address
limits:
  - {fact: batch, max: 8}
  - {fact: elements, max: 1073741824}
accelerator:
  Conv:
    - {fact: kernel, max: 5}
    - {fact: stride, one_of: [1], when: {is_dilated: true}}
    - {fact: input_rank, max: 4, otherwise: unsupported}
    - {fact: group_outputs, max: 3, when: {input_rank: 4, is_last: true}}
  Relu: []
  VendorsOwn: [{fact: rank, max: 4}]
cpu: [Softmax, Reshape]
notes: {Softmax: added to the reason}
"""
FACTS = """
    rank input_rank batch lengths elements sample_elements aligned_elements channels input_channels
    input_sides input_area constant_inputs mode axis keepdims blocksize kernel kernel_area
    kernel_volume groups group_inputs group_outputs stride largest_stride stride_excess dilation
    dilation_excess dilation_over_stride input_over_dilation is_dilated is_plain padding
    padding_excess output_padding feeds_shortcut is_last broadcast broadcasts_batch
    second_input_size rank_difference matrix_sides matrix_stack matmul_form reduced_axes
    uneven_split changed_axes changed_axis_count upscale upscale_excess computed_index_type
    sequence_batch
"""
NET = graph("a = Conv(x, w) p = Softmax(a) r = Relu(p) t = Softmax(r) n = Neg(t) y = Conv(n, w)")


@pytest.fixture(scope="module")
def result():
    return deploy(NET, target=yaml.safe_load(TARGET))


def test_its_target_file_places_as_it_did(result):
    assert list(devices(result).values()) == [
        *("accelerator", "cpu", "accelerator", "cpu", "unsupported", "cpu")
    ]
    assert "added to the reason" in result.tables["placement"][1]["reason"]


def test_its_facts_are_all_known():
    rules = [{"fact": name, "one_of": []} for name in FACTS.split()]

    assert deploy(NET, target={"name": "a", "accelerator": {"Tanh": rules}}).kind == "deploy_device"


def test_every_layer_that_leaves_is_the_layer_of_one_finding(result):
    assert sorted(finding.layer for finding in findings(result, "cpu_fallback")) == ["p", "t", "y"]
    assert [(f.layer, f.severity) for f in findings(result, "unsupported_op")] == [("n", "error")]


def test_its_columns_come_first_and_its_summary_keys_remain(result):
    columns = {
        "placement": "model layer covers call op ops device partition reason",
        "partitions": "model partition first_layer last_layer layers",
    }
    for table, names in columns.items():
        assert " ".join(result.tables[table][0]).startswith(names)
    assert {"target", "estimate", "note", "source", "batch_size", "partitions"} <= {*result.summary}
