"""Small tools for reading results, written without the code under test."""

import inspect
import io
import pickle

import numpy as np
import onnxruntime
import torch


def rows(result, table, **wanted):
    return [row for row in result.tables[table] if wanted.items() <= row.items()]


def row(result, table, **wanted):
    (only,) = rows(result, table, **wanted)
    return only


def findings(result, code):
    return [finding for finding in result.findings if finding.code == code]


def alarms(result):
    return [finding for finding in result.findings if finding.severity != "info"]


def is_exact(item, prefix=""):
    return item[f"{prefix}state"] == "identical" or item[f"{prefix}sqnr_db"] > 80


def sqnr_db(reference, candidate):
    reference, candidate = np.asarray(reference, np.float64), np.asarray(candidate, np.float64)
    return 10 * np.log10((reference**2).sum() / ((reference - candidate) ** 2).sum())


def all_inputs(data):
    return torch.cat([batch.inputs[0] for batch in data])


def outputs(model, data):
    return torch.cat([model.run(batch)[""] for batch in data])


def run_onnx(source, inputs, optimized=None):
    """The first output from a plain onnxruntime session, as a user would start it."""
    options = onnxruntime.SessionOptions()
    if optimized:
        options.optimized_model_filepath = str(optimized)
    content = source.SerializeToString() if hasattr(source, "graph") else str(source)
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: np.asarray(inputs)})[0]


def snapshot(module):
    state = {key: value.clone() for key, value in module.state_dict().items()}
    hooks = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in module.modules()]
    return state, [part.training for part in module.modules()], hooks


def assert_unchanged(module, before):
    state, *rest = snapshot(module)
    assert state.keys() == before[0].keys()
    assert all(torch.equal(state[key], before[0][key]) for key in state)
    assert tuple(rest) == before[1:]


def reads_legacy_files_safely():
    """Whether this torch takes `weights_only` for the format from before 1.6. 2.16 does not."""
    file = io.BytesIO()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def line_of(owner, text):
    lines, start = inspect.getsourcelines(owner)
    return start + next(number for number, line in enumerate(lines) if text in line)
