"""The choice of layers to raise, on noises and costs that are small enough to work by hand."""

from pipeline.tuning.ladder import Ladder, Raise, Source


def weights(layer, noise):
    return Source(noise, noise / 4, frozenset({layer}), frozenset({Raise(layer, "uint8")}))


def ladder(sources, **macs):
    rates = {"uint8": 0.4, "float": 1}
    costs = {
        Raise(name, level): n * rate for name, n in macs.items() for level, rate in rates.items()
    }
    return Ladder(sources, costs, list(macs))


def test_the_cheap_layer_is_raised_before_the_noisiest():
    steps = ladder(
        [weights("big", 10), weights("small", 8), weights("idle", 0)], big=100, small=1, idle=1
    )

    assert steps.rung(18) == set()
    assert steps.rung(12) == {("small", "uint8")}
    assert steps.rung(10) == {("small", "float")}
    assert steps.rung(5) == {("big", "uint8"), ("small", "uint8")}


def test_a_quantizer_between_two_layers_takes_both_to_remove():
    between = Source(100, 100, frozenset("ab"), frozenset())

    steps = ladder([between, weights("c", 1)], a=1, b=1, c=1)

    assert steps.rung(2) == {("a", "float"), ("b", "float")}


def test_early_raises_that_a_late_one_makes_needless_are_dropped():
    steps = ladder([weights("a", 100), weights("b", 1), weights("c", 1)], a=1000, b=1, c=1)

    assert steps.rung(30) == {("a", "uint8")}


def test_one_layer_stays_quantized_and_bans_and_costs_hold():
    steps = ladder([weights("a", 8), weights("b", 4)], a=1, b=1)

    assert steps.rung(0) == {("a", "float"), ("b", "uint8")}
    assert steps.without(steps.at_levels(["float"])).rung(0) == {("a", "uint8"), ("b", "uint8")}
    assert steps.rung(0, most_cost=0.5) == {("a", "uint8")}
