"""Small networks built at random from a seed, for tests of what must hold for any model.

`random_network(seed)` takes `networks.images()`, and FX, torch.export and ONNX can all trace it.
"""

import random

import torch
from torch import nn
from torch.nn import functional as F

from tests import networks

FUNCTIONS = {
    "relu": F.relu,
    "relu_method": lambda x: x.relu(),
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "affine": lambda x: x * 0.5 + 0.25,
    "gate": lambda x: x * torch.sigmoid(x),
    "pool": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "transpose": lambda x: x.transpose(2, 3).contiguous(),
}


class Swish(nn.Module):
    """A leaf of the user's own, which FX traces through."""

    def forward(self, x):
        return x * torch.sigmoid(x)


class Block(nn.Module):
    """Runs a list of (operation, argument, inputs). Each result can be read by later ones.

    Every tensor has 4 channels and the size of the block's input.
    """

    def __init__(self, chance, depth):
        super().__init__()
        self.program = []
        self.groups = []  # modules that `fuse_modules` may join
        unread = [0]
        for _ in range(chance.randint(2, 4)):
            newest = len(self.program)
            source = newest if chance.random() < 0.8 else chance.randint(0, newest)
            self._add_random(chance, depth, source)
            read = {index for *_, inputs in self.program for index in inputs}
            unread = [index for index in (*unread, len(self.program)) if index not in read]
        for index in unread[:-1]:
            self.program.append(("add", None, (len(self.program), index)))

    def forward(self, x):
        values = [x]
        for operation, argument, inputs in self.program:
            given = [values[index] for index in inputs]
            if operation == "modules":
                result = given[0]
                for name in argument:
                    result = getattr(self, name)(result)
            elif operation == "function":
                result = FUNCTIONS[argument](given[0])
            elif operation == "add":
                result = given[0] + given[1]
            else:
                result = getattr(self, argument)(torch.cat(given, 1))
            values.append(result)
        return values[-1]

    def _add_random(self, chance, depth, source):
        choices = ["conv", "conv", "conv", "leaf", "function", "add", "cat", "twice"]
        choice = chance.choice(choices + ["block", "block"] * depth)
        other = chance.randint(0, len(self.program))
        if choice == "conv":
            self._add_conv(chance, source)
        elif choice == "leaf":
            leaves = [nn.MaxPool2d(3, 1, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.Tanh(), Swish()]
            self.program.append(("modules", [self._own(chance.choice(leaves))], (source,)))
        elif choice == "function":
            self.program.append(("function", chance.choice(list(FUNCTIONS)), (source,)))
        elif choice == "add":
            self.program.append(("add", None, (source, other)))
            if chance.random() < 0.5:
                self.program.append(("modules", [self._shared_relu()], (len(self.program),)))
        elif choice == "cat":
            self.program.append(("cat", self._own(networks.conv(8, 4, 1)), (source, other)))
        elif choice == "twice":
            names = [self._own(networks.conv()), self._own(nn.Tanh())]
            self.program.append(("modules", names * 2, (source,)))
        else:
            names = [self._own(Block(chance, depth - 1))] * chance.choice([1, 1, 2])
            self.program.append(("modules", names, (source,)))

    def _add_conv(self, chance, source):
        options = {"bias": chance.random() < 0.5, "groups": chance.choice([1, 1, 2, 4])}
        names = [self._own(networks.conv(kernel=chance.choice([1, 3]), **options))]
        if chance.random() < 0.7:
            names.append(self._own(nn.BatchNorm2d(4)))
        ending = chance.choice(["own", "own", "shared", "function", "relu6", None])
        if ending == "own":
            names.append(self._own(nn.ReLU(inplace=chance.random() < 0.5)))
        if len(names) > 1:
            self.groups.append(list(names))
        if ending in ("shared", "relu6"):
            names.append(self._shared_relu() if ending == "shared" else self._own(nn.ReLU6()))
        self.program.append(("modules", names, (source,)))
        if ending == "function":
            self.program.append(("function", "relu", (len(self.program),)))

    def _own(self, module):
        name = f"{type(module).__name__.lower()}_{len(self._modules)}"
        self.add_module(name, module)
        return name

    def _shared_relu(self):
        if "relu" not in self._modules:
            self.relu = nn.ReLU()
        return "relu"


class RandomNetwork(nn.Module):
    def __init__(self, chance):
        super().__init__()
        self.stem = networks.conv()
        self.blocks = nn.Sequential(*(Block(chance, 1) for _ in range(chance.randint(1, 2))))
        self.pool = chance.choice([nn.MaxPool2d(4), nn.AvgPool2d(4), nn.AdaptiveAvgPool2d(2)])
        norm = [nn.BatchNorm1d(8)] * chance.randint(0, 1)
        self.head = nn.Sequential(nn.Linear(16, 8), *norm, nn.ReLU(), nn.Linear(8, 3))

    def forward(self, x):
        return self.head(torch.flatten(self.pool(self.blocks(self.stem(x))), 1))


def random_network(seed):
    return networks.build(lambda: RandomNetwork(random.Random(seed)), seed)


def fusable_groups(network):
    """Lists of paths for `torch.ao.quantization.fuse_modules`."""
    blocks = ((path, part) for path, part in network.named_modules() if isinstance(part, Block))
    groups = [[f"{path}.{name}" for name in group] for path, b in blocks for group in b.groups]
    return [*groups, ["head.0", "head.1"]]
