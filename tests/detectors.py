"""Tiny detectors whose `forward` ends in thresholds and NMS."""

import numpy as np
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator
from torchvision.ops import MultiScaleRoIAlign, nms

_SIZES = {"min_size": 32, "max_size": 64}


def backbone(channels=8):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, channels, 8, 8), nn.BatchNorm2d(channels), nn.ReLU())
    net.out_channels = channels
    return net


def ssd():
    body = backbone()
    body.out_channels = [8]
    return detection.ssd.SSD(body, DefaultBoxGenerator([[2]]), (32, 32), 4).eval()


def retinanet():
    anchors = AnchorGenerator(((12,),), ((1.0,),))
    return detection.RetinaNet(
        backbone(), 2, anchor_generator=anchors, score_thresh=0.0, **_SIZES
    ).eval()


def fcos():
    anchors = AnchorGenerator(((8,),), ((1.0,),))
    return detection.FCOS(
        backbone(32), 2, anchor_generator=anchors, score_thresh=0.0, **_SIZES
    ).eval()


def faster_rcnn():
    return detection.FasterRCNN(
        backbone(),
        3,
        rpn_anchor_generator=AnchorGenerator(((12,),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
        **_SIZES,
    ).eval()


class Own(nn.Module):
    """Functions between its layers, two heads, and a list of rows for each image."""

    def __init__(self, threshold=0.5):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.mix = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 1)
        self.cls, self.box = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 1)
        self.threshold = threshold

    def features(self, x):
        x = torch.relu(self.stem(4 * x - 2))
        return x + self.mix(x)

    def forward(self, x):
        x = self.features(x)
        scores = self.cls(x).flatten(2).mT.sigmoid()
        sides = self.box(x).flatten(2).mT.exp() * 4
        cells = torch.cartesian_prod(*map(torch.arange, x.shape[2:])).flip(1) * 8 + 4
        boxes = torch.cat([cells - sides[..., :2], cells + sides[..., 2:]], 2)
        return [self.pick(*it) for it in zip(boxes, scores, strict=True)]

    def pick(self, boxes, scores):
        scores, classes = scores.max(1)
        rows = torch.cat([boxes, scores[:, None], classes[:, None]], 1)[scores > self.threshold]
        return rows[nms(rows[:, :4], rows[:, 4], 0.5)]


class InNumpy(Own):
    def pick(self, boxes, scores):
        boxes, scores = boxes.numpy(), scores.numpy()
        keep = scores.max(1) > self.threshold
        return {
            "boxes": boxes[keep],
            "scores": scores.max(1)[keep],
            "labels": scores.argmax(1)[keep][::-1].copy()[::-1],  # as a sort leaves it
            "names": np.array(["cat", "dog"])[scores.argmax(1)[keep]],
        }


class OfList(Own):
    def forward(self, images):
        return super().forward(torch.stack([image.flip(0) for image in images]))


class Nested(nn.Module):
    """A wrapper that also takes the size to which its boxes are scaled."""

    def __init__(self):
        super().__init__()
        self.net = Own()

    def forward(self, scale, x):
        return [
            {"boxes": rows[:, :4] * factor, "scores": rows[:, 4], "labels": rows[:, 5].long()}
            for rows, factor in zip(self.net(x), scale, strict=True)
        ]


class Levels(Own):
    """One head under two paths, called for two sizes of feature map."""

    def __init__(self):
        super().__init__()
        del self.cls, self.box
        self.heads = nn.ModuleList([nn.Conv2d(8, 6, 1)] * 2)

    def forward(self, x):
        x = self.features(x)
        maps = [head(it) for head, it in zip(self.heads, (x, x[..., ::2, ::2]), strict=True)]
        rows = torch.cat([it.flatten(2) for it in maps], 2).mT
        corners = 20 + 10 * rows[..., :2]
        boxes = torch.cat([corners, corners + 4 * rows[..., 2:4].exp()], 2)
        return [self.pick(*it) for it in zip(boxes, rows[..., 4:].sigmoid(), strict=True)]


class Leaky(Own):
    """Its post-processing reads a tensor that a layer keeps for itself."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(self.stem, nn.Tanh())
        self.stem[0].register_forward_hook(lambda _, __, it: setattr(self, "kept", it.mean()))

    def pick(self, boxes, scores):
        return super().pick(boxes + self.kept, scores)


class InPlace(Own):
    """It changes one head's output before the last head has run."""

    def forward(self, x):
        x = self.features(x)
        scores = self.cls(x).sigmoid_().flatten(2).mT
        corners = 20 * self.box(x).flatten(2).mT[..., :2]
        boxes = torch.cat([corners, corners + 4], 2)
        return [self.pick(*it) for it in zip(boxes, scores, strict=True)]
