"""The recipes that the search may try. Each list runs from the fastest to the most accurate."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from pipeline.quantize.algorithms.arithmetic import tensor_noises
from pipeline.quantize.algorithms.noise import weight_noise
from pipeline.quantize.calibration import Calibrator
from pipeline.quantize.encodings import Encodings
from pipeline.quantize.plan import make_plan
from pipeline.quantize.recipe import Override, Recipe

_PRICES = [float(f"{digit}e{power}") for power in range(0, -5, -1) for digit in (5, 2, 1)]
_LEAST_PRICE = 1e-6
_STEPS = 15  # four trials can bisect this many
_TIME_FOR_SIZE = 0.2  # the model's whole size is worth this share of its time
_FLOAT = {"activations": {"bits": "float"}}
_WIDE = {"activations": {"bits": 16}, "weights": {"range": "full"}}  # no 8-bit kernel, no overflow


def with_algorithms(start: Recipe, saturates: bool) -> Recipe:
    """The recipe with the default's algorithms turned on, and its number formats unchanged."""
    default, ranges = Recipe(), set() if start.weights.range == "full" else {"range"}
    recipe = start.edited(
        activations=default.activations.model_dump(
            include={"arithmetic", "dynamic", "calibration", "equalize"}
        ),
        weights=default.weights.model_dump(
            include={"per_channel", "bias_correction", "rounding", *ranges}
        ),
    )
    if not saturates:
        return recipe
    safe = {"weights": {"range": "auto"}}
    own = (it.match for it in start.overrides if "range" in it.weights.model_fields_set)
    overrides = [Override.model_validate({"match": match, **safe}) for match in own]
    return recipe.edited(**safe).with_overrides(overrides)


def at_other_prices(base: Recipe, faster: bool) -> list[Recipe]:
    now = base.activations.noise_for_time
    prices = (price for price in _PRICES if price != now and (price > now) == faster)
    return [base.edited(activations={"noise_for_time": price}) for price in prices]


def with_float_layers(calibrator: Calibrator, base: Recipe) -> list[Recipe]:
    """Recipes that leave more and more layers in float, though never all.

    The first to go are those whose weights add the most noise for the time and bytes that they
    save. `noise_for_time` is lowered to match, so the other layers make the same trade.
    """
    statistics, encodings = calibrator.statistics, _encodings(calibrator, base)
    total = sum(layer.weight.numel() for layer in encodings.layers.values())
    worth: dict[str, float] = defaultdict(float)
    for op, layer in encodings.layers.items():
        saved = max(statistics.costs.saved_by_integers(op), 0)
        saved += _TIME_FOR_SIZE * layer.weight.numel() / total
        worth[op.covers[0]] += weight_noise(encodings, statistics.gradients(), op) / saved
    recipes = []
    for layers in _heads(sorted(worth, key=worth.__getitem__, reverse=True)[:-1]):
        price = min(max(worth[layers[-1]], _LEAST_PRICE), base.activations.noise_for_time)
        recipe = base.edited(activations={"noise_for_time": float(f"{price:.0e}")})
        recipes.append(recipe.with_overrides([Override.of(name, _FLOAT) for name in layers]))
    return recipes


def with_16_bits(calibrator: Calibrator, base: Recipe, kept: Collection[str]) -> list[Recipe]:
    """Recipes that give more and more layers 16 bits, noisiest tensors first. Tensors that a `kept`
    layer reads or writes stay at 8 bits."""
    noises, _ = tensor_noises(_encodings(calibrator, base), calibrator.statistics)
    layers_of = {
        tensor: [op.covers[0] for op in (*tensor.consumers, tensor.source) if op]
        for tensor in sorted(noises, key=noises.__getitem__, reverse=True)
    }
    # An override widens every tensor of its layer, and so reaches that layer's neighbours.
    barred = {name for own in layers_of.values() if set(own) & set(kept) for name in own}
    order: list[str] = []
    for own in layers_of.values():
        if set(own).isdisjoint(order):
            order += [name for name in own if name not in barred][:1]
    return [base.with_overrides([Override.of(it, _WIDE) for it in own]) for own in _heads(order)]


def _encodings(calibrator: Calibrator, recipe: Recipe) -> Encodings:
    return Encodings(calibrator.sim, make_plan(calibrator.sim, recipe))


def _heads(layers: Sequence[str]) -> list[Sequence[str]]:
    """Longer and longer prefixes of the list. The first layers matter most, so the steps grow."""
    counts = {round(len(layers) ** (step / (_STEPS - 1))) for step in range(_STEPS)}
    return [layers[:count] for count in sorted(counts) if layers]
