"""Which tensors and layers of a simulator are quantized, and with which options."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from pipeline.core.errors import InputError, did_you_mean
from pipeline.models.layer_graph import WEIGHTED, Key, Kind
from pipeline.quantize.blocks import SMALLEST_BLOCK, BlockScheme, matrix_of
from pipeline.quantize.operators import JOINS, UNARY, data_inputs
from pipeline.quantize.recipe import Activations, LayerRecipe, Override, Recipe, Weights
from pipeline.quantize.simulator.parts import ActivationSwitch, Name, Op, QuantSim

_TIED_TO_A_SCALE = WEIGHTED | {Kind.ADD}  # after other writers, a multiplication can be inserted
_FEWEST_ROWS = 64  # smaller embeddings, such as those of token types, are not worth it


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """An activation with one quantizer."""

    name: Name
    consumers: tuple[Op, ...]  # the operations that it is quantized for
    by_writer: bool  # it is quantized as it is written, and so for every reader
    writer: Op | None  # the conv or linear that writes it quantized
    can_equalize: bool
    readers: frozenset[Key | None] = frozenset()  # the layers of the consumers
    # In a quantized model: one switch, or one for each layer that reads the tensor.
    switches: tuple[ActivationSwitch, ...] = ()
    # In a float model: the max pools and reshapes before the consumers, which keep its scale.
    carriers: tuple[Name, ...] = ()
    source: Op | None = None  # the operation that writes it, where that computes on integers
    axis: int | None = None  # of its channels, counted from the end

    @property
    def products(self) -> list[Op]:
        return [op for op in self.consumers if op.product]

    def touches(self, keys: Collection[Key]) -> bool:
        """Whether one of these layers reads it, or has a switch for it."""
        owners = (switch.members[-1].key for switch in self.switches)
        return any(key in keys for key in (*owners, *self.readers))


class BlockLayer(NamedTuple):
    """A matrix that is stored in blocks, and the linears and lookups that share it."""

    ops: tuple[Op, ...]
    scheme: BlockScheme


@dataclass
class Plan:
    activations: dict[QuantizedTensor, Activations] = field(default_factory=dict)
    weights: dict[Op, Weights] = field(default_factory=dict)
    blocks: list[BlockLayer] = field(default_factory=list)  # these are not in `weights`
    float_layers: dict[str, list[int]] = field(default_factory=dict)  # and their calls
    integer: dict[Op, None] = field(default_factory=dict)  # the ops that compute in integers
    # Integer adds that run inside a conv's kernel, so that the conv's output is never quantized.
    fused_adds: dict[Op, Op] = field(default_factory=dict)

    @property
    def float_arithmetic(self) -> tuple[Key, ...]:
        """The layers that have int8 weights but compute entirely in float."""
        keys = {op.members[-1].key for op in self.weights if op.operands}
        return tuple(sorted(keys - {op.key for op in self.integer if op.operands}))

    def leave_float(self, op: Op) -> None:
        """Keeps the float weights of an op that does not compute in integers."""
        self.weights.pop(op, None)
        layer, call = op.members[-1].key
        self.float_layers[layer] = sorted({*self.float_layers.get(layer, ()), call})


class _Claim(NamedTuple):
    """A quantized operation that reads or writes a tensor."""

    op: Op
    recipe: LayerRecipe
    writes: bool = False
    carriers: tuple[Name, ...] = ()

    @property
    def rank(self) -> tuple[int, int, bool]:
        """The widest layer decides, then the one with the latest override, then the writer."""
        return int(self.recipe.activations.bits), self.recipe.last_override, self.writes


def make_plan(sim: QuantSim, recipe: Recipe, integer: Collection[Op] | None = None) -> Plan:
    """What a recipe quantizes in a float model. If `integer` is given, only those operations
    compute in integers. Otherwise all do that can."""
    sim.support.require(recipe.to_mapping())
    plan, layers = Plan(), list(_layer_ops(sim))
    _refuse_idle_overrides(recipe, [name for op in layers for name in op.covers])
    claims: dict[Name, list[_Claim]] = defaultdict(list)
    # For each value that is quantized already: the tensor whose scale it has, and the path from
    # there.
    rounded: dict[Name, tuple[Name, ...]] = {}
    axes: dict[Name, int | None] = {}
    data, inner = {*sim.inputs, *(name for op in layers for name in op.writes)}, _inner_ops(sim)
    allowed = set(layers if integer is None else integer)
    in_blocks: dict[Op, BlockScheme] = {}
    for op in layers:
        own = recipe.for_layer(op.covers)
        if own.is_float:
            plan.leave_float(op)
            continue
        if not op.is_float32:
            continue
        if own.weights.block_size and (scheme := _block_scheme(sim, op, own)):
            in_blocks[op] = scheme
            continue
        if own.weights.block_size:
            own = replace(own, weights=own.weights.model_copy(update={"bits": 8}))
        if op.keeps_scale and op.reads[0] in rounded:
            rounded[op.writes[0]] = (*rounded[op.reads[0]], op.writes[0])
        conv = _conv_that_adds(sim, op, plan)
        inputs = tuple(it for it in data_inputs(sim, op) if not (conv and it in conv.writes))
        if sim.support.dynamic_linears and op.product and not op.product.kernel:
            own = _dynamic_if_free(own)
        if recipe.accelerator and op.product and not op.product.kernel:
            stated = {str(key): it for key, it in recipe.accelerator.linear_weights.items()}
            own = replace(own, weights=own.weights.model_copy(update=stated))
        if own.activations.dynamic:
            can = bool(op.product and not op.product.kernel)
        elif op.type in (*JOINS, *UNARY):  # only after convs: a transformer's adds stay float
            can = op in inner and data.issuperset(inputs)
            can &= bool(conv) or not rounded.keys().isdisjoint(inputs)
            # If a reader asks for equalisation, a float multiplication must precede the quantizer.
            readers = (it for it in sim.consumers(sim.result_of(op)) if it.product)
            asks = any(recipe.for_layer(it.covers).activations.strength for it in readers)
            can &= op.type == "Add" or not asks
        else:
            can = bool(op.operands) or (op.type == "MatMul" and op in inner and data >= set(inputs))
        can &= bool(op.operands or conv) or op.type in sim.support.operators
        is_integer = can and op in allowed and own.activations.arithmetic != "float"
        if op.operands and not is_integer and not sim.support.unpacks_weights:
            plan.leave_float(op)
        elif op.operands or _is_embedding(sim, op):
            plan.weights[op] = own.weights if is_integer else own.weights.on_floats()
        if not is_integer:
            continue
        plan.integer[op] = None
        plan.fused_adds |= {op: conv} if conv else {}
        shared = {} if own.activations.dynamic else rounded
        origins = [shared.get(name, (name,)) for name in inputs]
        axis = next((axes.get(name) for name, *_ in origins if name in rounded), None)
        axis = op.product.channel_axis if op.product else None if op.type == "MatMul" else axis
        for origin, *carriers in origins:
            claims[origin].append(_Claim(op, own, carriers=tuple(carriers)))
            axes[origin] = axes.get(origin) or axis
        result = sim.result_of(op)
        if not own.activations.dynamic:
            claims[result].append(_Claim(op, own, writes=True))
            axes[result] = axis
        if sim.writes_integers(op) and not own.activations.dynamic:
            rounded[result] = (result,)
    plan.blocks = _shared(sim, in_blocks)
    if not plan.weights and not plan.blocks:
        raise InputError(
            "there is nothing to quantize: the model has no conv, linear or embedding in float32 "
            "or half precision, or the recipe leaves them all float"
        )
    if recipe.activations.dynamic and not sim.support.unpacks_weights:
        _refuse_mostly_convs(sim)
    for name, rivals in claims.items():
        for tensor, options in _quantizers_of(sim, name, rivals):
            axis = (
                tensor.consumers[0].as_product.channel_axis if tensor.can_equalize else axes[name]
            )
            plan.activations[replace(tensor, axis=axis)] = options
    return plan


def _conv_that_adds(sim: QuantSim, op: Op, plan: Plan) -> Op | None:
    """The integer conv whose kernel can do this residual add before quantizing its output, if
    any."""
    if op.type != "Add" or len(set(op.reads)) != 2 or sim.rounds_output_of(Kind.CONV):
        return None
    writers = (sim.writers.get(name) for name in op.reads if sim.sole_reader(name) is op)
    convs = [it for it in writers if it and it in plan.integer and it.kind is Kind.CONV]
    return max(convs, key=sim.positions.__getitem__, default=None)


def _dynamic_if_free(own: LayerRecipe) -> LayerRecipe:
    """Makes a linear dynamic where the recipe leaves the choice open. With `arithmetic: integer` it
    stays static, so that no floats pass between the layers."""
    asked = own.activations
    if asked.dynamic and not own.weights.per_channel:
        raise InputError("this runtime's dynamic linears need weights.per_channel=true")
    dynamic = asked.dynamic or (asked.chooses_arithmetic and own.weights.per_channel)
    return replace(own, activations=asked.model_copy(update={"dynamic": dynamic}))


def _refuse_mostly_convs(sim: QuantSim) -> None:
    sizes = {op: sim.constants[sim.weight_of(op)].numel() for op in sim.products}
    share = sum(n for op, n in sizes.items() if op.as_product.kernel) / max(sum(sizes.values()), 1)
    if share > 0.5:
        raise InputError(
            f"with dynamic activations, runtime={sim.support.runtime} leaves convs in float, and "
            f"they hold {share:.0%} of the weights. Use recipe=default, whose linears are dynamic."
        )


def quantized_tensors(sim: QuantSim) -> list[QuantizedTensor]:
    """The quantized activations of a model that is quantized already."""
    by_source: dict[Name, list[ActivationSwitch]] = defaultdict(list)
    for switch in sim.activations:
        by_source[switch.source].append(switch)
    writers = {op.key: op for op in sim.products}
    # A layer that pads its input and then quantizes it again does not need the earlier quantizer.
    inner = {(s.source, s.members[-1].key) for s in sim.activations if not s.by_writer}
    found = []
    for switches in by_source.values():
        first, names = switches[0], [switch.name for switch in switches]
        consumers = tuple(op for name in names for op in sim.consumers(name))
        writer = writers.get(first.members[-1].key) if first.by_writer else None
        is_tied = first.by_writer and bool(writer or first.members[0].kind in _TIED_TO_A_SCALE)
        can_equalize = all(
            it.qparams and _can_equalize(sim, it.name, consumers, is_tied, writer)
            for it in switches
        )
        readers = frozenset(op.key for op in consumers if (op.writes[0], op.key) not in inner)
        facts = first.name, consumers, first.by_writer, writer, can_equalize, readers
        axis = consumers[0].as_product.channel_axis if can_equalize else _channel_axis(sim, first)
        found.append(QuantizedTensor(*facts, switches=tuple(switches), axis=axis))
    return found


def _channel_axis(sim: QuantSim, switch: ActivationSwitch) -> int | None:
    """The channel axis that `make_plan` gave the tensor, on which gradient calibration depends."""
    op = sim.writers.get(switch.source) if switch.by_writer else None
    while op and not op.operands and op.reads:
        op = sim.writers.get(op.reads[0])
    ops = (op, *sim.consumers(switch.name))
    return next((it.product.channel_axis for it in ops if it and it.product), None)


def _layer_ops(sim: QuantSim) -> Iterator[Op]:
    """The ops that belong to a layer and depend on the values of the model's inputs."""
    data = set(sim.inputs)
    for op in sim.ops:
        if not op.reads_shape_only and not data.isdisjoint(op.reads):
            data.update(op.writes)
            if op.members:
                yield op


def _inner_ops(sim: QuantSim) -> set[Op]:
    """The ops that lead to a conv or a linear. Whatever follows the last of those stays float,
    since it is little work and often joins values of different kinds, such as boxes and scores. So
    does a concat that also leads straight to an output."""
    found: set[Op] = set()
    final = set(sim.outputs.values())  # the values that reach an output through no weights
    for op in reversed(sim.ops):
        readers = (it for name in op.writes for it in sim.readers[name] if not it.reads_shape_only)
        if op.operands or not found.isdisjoint(readers):
            found.add(op)
        if not (op.operands or op.reads_shape_only or final.isdisjoint(op.writes)):
            final.update(op.reads)
    return {op for op in found if op.type != "Concat" or op.writes[0] not in final}


def _is_embedding(sim: QuantSim, op: Op) -> bool:
    table = None if op.table is None else sim.constants.get(sim.weight_of(op))
    return table is not None and table.dtype is torch.float32 and len(table) >= _FEWEST_ROWS


def _block_scheme(sim: QuantSim, op: Op, recipe: LayerRecipe) -> BlockScheme | None:
    """The layer's blockwise scheme, or None if no kernel supports blocks for it."""
    if not (_is_embedding(sim, op) or (op.product and not op.product.kernel)):
        return None
    scheme = BlockScheme.of(recipe, matrix_of(sim, op).shape[1])
    return scheme if scheme.block_size >= SMALLEST_BLOCK else None


def _shared(sim: QuantSim, schemes: dict[Op, BlockScheme]) -> list[BlockLayer]:
    """Groups equal matrices, such as a tied head and embedding, to be stored once with the most
    bits."""
    groups: dict[tuple[float, ...], list[list[Op]]] = defaultdict(list)
    for op in schemes:
        matrix = matrix_of(sim, op)
        alike = groups[(*matrix.shape, *matrix[-1, :8].tolist())]
        if same := next((it for it in alike if matrix_of(sim, it[0]).equal(matrix)), None):
            same.append(op)
        else:
            alike.append([op])
    found = sorted(
        (it for alike in groups.values() for it in alike), key=lambda it: sim.positions[it[-1]]
    )
    return [
        BlockLayer(tuple(ops), max(map(schemes.__getitem__, ops[::-1]), key=lambda it: it.bits))
        for ops in found
    ]


def _quantizers_of(
    sim: QuantSim, name: Name, claims: list[_Claim]
) -> Iterator[tuple[QuantizedTensor, Activations]]:
    """A tensor's quantizers: one, or two if it is equalised for only some of its readers. Dynamic
    readers get another."""
    dynamic = [claim for claim in claims if claim.recipe.activations.dynamic]
    if 0 < len(dynamic) < len(claims):
        yield from _quantizers_of(sim, name, [claim for claim in claims if claim not in dynamic])
        tensor, options = _quantizer(sim, name, dynamic)
        yield replace(tensor, can_equalize=False), options.model_copy(update={"equalize": 0.0})
        return
    readers = [claim for claim in claims if not claim.writes]
    is_due = any(claim.writes and sim.writes_integers(claim.op) for claim in claims)
    products = [claim for claim in readers if claim.op.product]
    whole, options = _quantizer(sim, name, claims)
    if is_due or options.strength or not any(c.recipe.activations.strength for c in products):
        yield from [(whole, options)] if readers or is_due else ()
    elif (multiplied := _quantizer(sim, name, products))[0].can_equalize:
        yield multiplied
        if others := [claim for claim in readers if not claim.op.product]:
            yield _quantizer(sim, name, others)
    else:
        yield whole, options


def _quantizer(
    sim: QuantSim, name: Name, claims: list[_Claim]
) -> tuple[QuantizedTensor, Activations]:
    readers = [claim for claim in claims if not claim.writes]
    consumers = tuple(claim.op for claim in readers)
    writer = next((claim.op for claim in claims if claim.writes), None)
    can_equalize = _can_equalize(sim, name, consumers, writer is not None, writer)
    tensor = QuantizedTensor(
        name,
        consumers,
        by_writer=writer is not None,
        writer=writer if writer and writer.operands else None,
        can_equalize=can_equalize,
        readers=frozenset(op.key for op in consumers),
        carriers=tuple(dict.fromkeys(name for claim in readers for name in claim.carriers)),
        source=writer,
    )
    strength: float | str = (
        max(c.recipe.activations.strength for c in readers) if can_equalize else 0
    )
    if not strength and all(claim.recipe.activations.equalize for claim in claims):
        strength = "auto" if any(c.recipe.activations.equalize == "auto" for c in claims) else 0
    options = max(claims, key=lambda claim: claim.rank).recipe.activations
    return tensor, options.model_copy(update={"equalize": strength})


def _can_equalize(
    sim: QuantSim, name: Name, readers: Sequence[Op], by_writer: bool, writer: Op | None
) -> bool:
    """Whether a fixed equalisation strength can be applied to this tensor.

    The readers must be convs or linears with the same channel axis and unshared weights. The
    factors go into an extra multiplication or, if the tensor is quantized as it is written, into
    the writer's weights. From there they can pass a ReLU and max pools, but not a ReLU6.
    """
    layers = [*readers, writer] if by_writer else readers
    axes = {op.product.channel_axis if op and op.product else None for op in layers}
    if not readers or len(axes) > 1 or None in axes:
        return False
    if not all(map(sim.has_own_weights, filter(None, layers))):
        return False
    if writer is None and not sim.support.scales_floats:
        return False
    if writer is None:
        return all(name in op.reads for op in readers) or _reaches_only(sim, name, readers)
    is_clipped = Kind.RELU6 in (sim.writers[name].kind, writer.members[-1].kind)
    return not is_clipped and _reaches_only(sim, name, readers)


def _reaches_only(sim: QuantSim, name: Name, readers: Sequence[Op]) -> bool:
    """Whether only these ops read the value, directly or after max pools."""
    others = (op for op in sim.readers[name] if op not in readers and not op.reads_shape_only)
    return name not in sim.outputs.values() and all(
        op.type == "MaxPool" and _reaches_only(sim, op.writes[0], readers) for op in others
    )


def _refuse_idle_overrides(recipe: Recipe, layers: list[str]) -> None:
    for glob in (glob for override in recipe.overrides for glob in override.globs):
        if not Override(match=glob).matches(layers):
            hint = did_you_mean(glob, dict.fromkeys(layers))
            if Override(match=f"{glob}.*").matches(layers):
                hint = f"For the layers inside that module, use '{glob}[.:]*'."
            raise InputError(f"the recipe's override '{glob}' matches no layer. {hint}")
