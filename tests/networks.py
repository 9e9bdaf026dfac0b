"""Small networks, each built around something that trips up tracing, pairing or fusing."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F


class Forward(nn.Module):
    """A module whose forward is a function of the module and the inputs."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Apply(nn.Module):
    """A leaf module around a function of one tensor."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def conv(inputs=4, outputs=4, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})


def settled(module):
    """In eval mode, with BatchNorm statistics far enough from 0 and 1 for folding to matter."""
    generator = torch.Generator().manual_seed(0)
    for part in module.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            tensors = part.running_mean, part.running_var, part.weight, part.bias
            for tensor, low in zip(tensors, (-0.5, 0.5, 0.5, -0.5), strict=True):
                if tensor is not None:
                    tensor.data = torch.rand(tensor.shape, generator=generator) + low
    return module.eval()


class SharedRelu(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = conv(), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = conv(bias=False), nn.BatchNorm2d(4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += x
        return self.relu(y)


def residual():
    head = [nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(64, 5)]
    return nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU6(), SharedRelu(), *head)


def functional_ops():
    def forward(m, x):
        y = F.relu(m.a(x))
        y = torch.add(m.b(y), y).relu_()
        y = torch.cat([1 - y, 2 / (y**2 + 1)], 1)[:, 2:6].contiguous()
        y = F.interpolate(F.max_pool2d(y, 2), scale_factor=2.0) + x + y
        return F.hardtanh(m.c(y), 0, 6).mean((2, 3)).softmax(-1)

    return Forward(forward, a=conv(), b=conv(), c=conv())


def branch_before_batch_norm():
    def forward(m, x):
        y = m.conv(x)
        return m.head(m.bn(y) + y)

    return Forward(forward, conv=conv(), bn=nn.BatchNorm2d(4), head=conv())


def write_through_a_view():
    def forward(m, x):
        y = m.a(x)
        y[:, 0] += 3
        y.transpose(2, 3).sigmoid_()
        return m.b(y)

    return Forward(forward, a=conv(), b=conv())


def writes_to_its_input_and_a_buffer():
    def forward(m, x):
        m.passes += 1
        x *= 2
        return m.conv(m.relu(x))

    module = Forward(forward, relu=nn.ReLU(inplace=True), conv=conv())
    module.register_buffer("passes", torch.zeros((), dtype=torch.long))
    return module


def siamese():
    tower = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU())
    return Forward(lambda m, x: m.tower(x) - m.tower(3 * x.flip(-1)), tower=tower)


def one_conv_two_norms():
    parts = {"conv": conv(), "bn1": nn.BatchNorm2d(4), "bn2": nn.BatchNorm2d(4)}
    return Forward(lambda m, x: m.bn2(m.conv(m.bn1(m.conv(x)))), **parts)


def aliased_module():
    relu = nn.ReLU()
    return nn.Sequential(conv(), relu, conv(padding_mode="reflect"), relu, nn.Identity())


def transposed():
    return nn.Sequential(
        nn.ConvTranspose2d(4, 6, 2, stride=2),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.ConvTranspose2d(6, 4, 3, groups=2, bias=False),
        nn.BatchNorm2d(4, affine=False),
    )


def other_ranks():
    def forward(m, x):
        volume = m.bn3(m.conv3(x.unsqueeze(1)))
        line = m.bn1(m.conv1(volume.flatten(2))).relu()
        return m.bn0(m.fc(line.mean(2)))

    return Forward(
        forward,
        conv3=nn.Conv3d(1, 2, 3),
        bn3=nn.BatchNorm3d(2),
        conv1=nn.Conv1d(2, 3, 3, padding="same"),
        bn1=nn.BatchNorm1d(3),
        fc=nn.Linear(3, 5),
        bn0=nn.BatchNorm1d(5),
    )


def perceptron():
    hidden = Forward(lambda m, x: F.gelu(m.drop(m.fc(x))), fc=nn.Linear(16, 16), drop=nn.Dropout())
    layers = [nn.Linear(256, 16), nn.ReLU(), hidden, nn.Linear(16, 3)]
    return nn.Sequential(nn.Flatten(), *layers)


def attention():
    layer = nn.TransformerEncoderLayer(64, 2, 32, batch_first=True)
    return Forward(lambda m, x: m.fc(m.layer(x.flatten(2))), layer=layer, fc=nn.Linear(64, 3))


def recurrent():
    def forward(m, x):
        sequence, (last, _) = m.lstm(x.flatten(2))
        return m.fc(sequence[:, 0] + last[0])

    return Forward(forward, lstm=nn.LSTM(64, 6, batch_first=True), fc=nn.Linear(6, 3))


class RawBlock(nn.Module):
    """A pattern written with parameters and functions alone."""

    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(torch.randn(4, 4, 3, 3) / 6)
        self.register_buffer("mean", torch.rand(4))
        self.register_buffer("var", torch.rand(4) + 0.5)

    def forward(self, x):
        return F.relu(F.batch_norm(F.conv2d(x, self.kernel), self.mean, self.var))


def raw_parameters():
    normed = nn.utils.parametrizations.weight_norm(conv())
    return nn.Sequential(RawBlock(), normed, nn.BatchNorm2d(4), nn.SiLU(inplace=True))


def squeezed():
    parts = {"conv": conv(), "norm": nn.GroupNorm(2, 4), "act": nn.PReLU(4), "fc": nn.Linear(4, 3)}

    def forward(m, x):
        return m.fc(F.adaptive_avg_pool2d(m.act(m.norm(m.conv(x))), 1).squeeze())

    return Forward(forward, **parts)


@dataclass
class Detection:
    scores: torch.Tensor
    missing: None = None


def nested_output():
    def forward(m, x):
        y = m.conv(x)
        peak, where = y.flatten(1).max(1)
        return {"maps": (y, m.relu(y)), "found": Detection(peak), "where": where}

    return Forward(forward, conv=conv(), relu=nn.ReLU())


# Every one of these takes images of shape (4, 8, 8).
ALL = [
    residual,
    functional_ops,
    branch_before_batch_norm,
    write_through_a_view,
    writes_to_its_input_and_a_buffer,
    siamese,
    one_conv_two_norms,
    aliased_module,
    transposed,
    other_ranks,
    perceptron,
    attention,
    recurrent,
    raw_parameters,
    squeezed,
    nested_output,
]


def build(factory=residual, seed=0):
    torch.manual_seed(seed)
    return settled(factory())


def images(count=16, seed=1):
    return torch.randn(count, 4, 8, 8, generator=torch.Generator().manual_seed(seed))
