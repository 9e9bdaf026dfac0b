"""Finds the layer that each event of an eager run belongs to."""

from __future__ import annotations

from pipeline.models.eager.events import Call, Conversion, Record
from pipeline.models.eager.watch import Site
from pipeline.models.layer_graph import Member
from pipeline.models.naming import Naming

Owners = dict[Site, tuple[Member, ...]]


def find_owners(record: Record, naming: Naming) -> Owners:
    """A module that is a layer is listed once, by its own site, for all that happens inside it.

    Outside any layer, rounding goes to the layer that wrote the tensor, and dequantizing to the
    first to read it. At the model's inputs and outputs there is only one of the two.
    """
    owners: Owners = {}
    writers: dict[int | None, tuple[Member, ...]] = {}
    readers: dict[int | None, tuple[Member, ...]] = {}
    loose: list[Conversion] = []
    for event in record.events:
        members: tuple[Member, ...] = ()
        if layer := naming.layer_frame(event.stack):
            members = owners[Site(layer.path, layer.call)] = (naming.module_member(layer),)
        elif isinstance(event, Call) and event.operations:
            members = owners[event.site] = tuple(map(naming.member_of, event.operations))
        if isinstance(event, Conversion):
            writers[event.after] = writers.get(event.before, ())
            loose += [] if members else [event]
        elif event.operations:
            writers.update(dict.fromkeys(event.writes, members))
            readers.update({value: members for value in event.reads if value not in readers})
    for conversion in reversed(loose):
        writer, reader = writers.get(conversion.before, ()), readers.get(conversion.after, ())
        readers.setdefault(conversion.before, reader)
        owners.setdefault(
            conversion.site, (writer or reader) if conversion.name else (reader or writer)
        )
    return owners
