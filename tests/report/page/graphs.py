"""A small residual network's stored results, written by hand."""

from tests.report import made_up

# Each layer with the layers that it reads.
NETWORK = {
    "<input 0>": [],
    "stem": ["<input 0>"],
    "body.0.conv": ["stem"],
    "body.0:view": ["body.0.conv"],
    "body.0:add": ["stem", "body.0:view"],
    "body.1.conv": ["body.0:add"],
    "body.1:add": ["body.0:add", "body.1.conv"],
    "head": ["body.1:add"],
}
OWN_DB = {"stem": 45, "body.0.conv": 35, "body.0:add": 25, "body.1.conv": 12, "body.1:add": 41}


def edges(network):
    numbers = {name: at for at, name in enumerate(network)}
    return [
        {"model": "onnx", "layer": name, "call": 0, "covers": [name], "type": "Conv2d"}
        | {"is_reshape": name.endswith(":view"), "inputs": [numbers[it] for it in inputs]}
        for name, inputs in network.items()
    ]


def drift(network=NETWORK, own_db=OWN_DB):
    result = made_up.drift({name: (db, db) for name, db in own_db.items()})
    result.tables["layer_graph"] = edges(network)
    return result
