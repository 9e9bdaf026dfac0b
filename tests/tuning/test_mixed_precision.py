"""The choice of precision levels, on noises and costs that are small enough to work by hand."""

from pipeline.tuning.mixed_precision import MixedPrecision, Precision, Rounding


def weights(layer, noise):
    return Rounding(noise, noise / 4, frozenset({layer}), frozenset({Precision(layer, "uint8")}))


def choices(roundings, **macs):
    rates = {"uint8": 0.4, "float": 1}
    costs = {
        Precision(name, level): n * rate
        for name, n in macs.items()
        for level, rate in rates.items()
    }
    return MixedPrecision(roundings, costs, list(macs))


def test_the_cheap_layer_gets_more_precision_before_the_noisiest():
    steps = choices(
        [weights("big", 10), weights("small", 8), weights("idle", 0)], big=100, small=1, idle=1
    )

    assert steps.assign(18) == set()
    assert steps.assign(12) == {("small", "uint8")}
    assert steps.assign(10) == {("small", "float")}
    assert steps.assign(5) == {("big", "uint8"), ("small", "uint8")}


def test_a_quantizer_between_two_layers_takes_both_to_remove():
    between = Rounding(100, 100, frozenset("ab"), frozenset())

    steps = choices([between, weights("c", 1)], a=1, b=1, c=1)

    assert steps.assign(2) == {("a", "float"), ("b", "float")}


def test_early_choices_that_a_late_one_makes_needless_are_dropped():
    steps = choices([weights("a", 100), weights("b", 1), weights("c", 1)], a=1000, b=1, c=1)

    assert steps.assign(30) == {("a", "uint8")}


def test_one_layer_stays_quantized_and_bans_and_costs_hold():
    steps = choices([weights("a", 8), weights("b", 4)], a=1, b=1)

    assert steps.assign(0) == {("a", "float"), ("b", "uint8")}
    assert steps.without(steps.at_levels(["float"])).assign(0) == {("a", "uint8"), ("b", "uint8")}
    assert steps.assign(0, most_cost=0.5) == {("a", "uint8")}
