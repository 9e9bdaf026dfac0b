import random
from itertools import combinations

from pipeline.report.store.manifest import Manifest, StageRecord
from pipeline.report.views.page.stage_graph import HEIGHT, stage_graph


def test_a_stage_stands_right_of_all_that_it_reads_and_no_boxes_overlap():
    chance, names = random.Random(0), [f"s{number}" for number in range(25)]
    needs = {name: chance.sample(names[:at], min(at, at % 4)) for at, name in enumerate(names)}
    manifest = Manifest(name="x", stages_left=dict.fromkeys(names, "fuse"), needs=needs)

    boxes = {box.stage: box for box in stage_graph(manifest).boxes}

    edges = [(need, stage) for stage, needs in manifest.needs.items() for need in needs]
    assert len(edges) > 30 and all(boxes[need].x < boxes[stage].x for need, stage in edges)
    assert all(a.x != b.x or abs(a.y - b.y) >= HEIGHT for a, b in combinations(boxes.values(), 2))


def test_stages_to_come_are_drawn_and_an_implied_edge_is_not():
    done = {
        "a": StageRecord(kind="load_model", status="ok", seconds=4),
        "b": StageRecord(kind="fuse", status="cached", seconds=1),
    }
    needs = {"a": [], "b": ["a"], "c": ["a", "b"]}

    graph = stage_graph(Manifest(name="x", stages=done, stages_left={"c": "evaluate"}, needs=needs))

    assert [(box.status, box.share) for box in graph.boxes] == [
        ("ok", 1),
        ("cached", 0.25),
        ("unfinished", 0),
    ]
    assert len(graph.paths) == 2
