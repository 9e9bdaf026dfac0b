"""A task as a user would add one: the first output is an angle, and the second means nothing."""

import torch

import pipeline


def squared_error(angles, labels):
    return (angles - labels).square()


class Angle(pipeline.Task):
    name = "angle"
    metrics = (
        pipeline.Metric(
            "rmse", squared_error, lambda sums: (sums[0] / sums[1]).sqrt(), higher_is_better=False
        ),
    )

    def decode(self, output, batch):
        return output[:, 0]

    def loss(self, output, labels):
        return squared_error(output[:, 0], labels).mean()

    def ranked(self, output, batch):
        return output[:, :1]


def samples(count=200):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 2, generator=generator)
    return inputs, inputs[:, 0] + 0.5 * (-1) ** torch.arange(count)
