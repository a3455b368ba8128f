"""The shape of a topology, as plain data and as a drawing."""

from typing import Any

from restante.topology.app import Topology
from restante.topology.lineage import Lineage


def outline_of(app: Topology) -> dict[str, Any]:
    app = app.whole
    parents = Lineage(app).declared
    return {
        "name": app.name,
        "sources": list(app.sources),
        "receivers": list(app.receivers),
        "classes": {name: {"key": each.key, "parents": sorted(parents[name])} for name, each in app.classes.items()},
        "routes": [
            {
                "source": route.source.name,
                "receiver": route.receiver.name,
                "classes": list(route.classes),
                "filtered": bool(route.where),
            }
            for route in app.routes
        ],
    }


def _label(text: str) -> str:
    return '"' + "".join(char if char.isalnum() or char in " _-,.()" else f"#{ord(char)};" for char in text) + '"'


def mermaid(outline: dict[str, Any]) -> str:
    ids = {
        kind: {name: f"{kind[0]}{at}" for at, name in enumerate(outline[kind])}
        for kind in ("sources", "receivers", "classes")
    }
    lines = [f"{id_}([{_label(name)}])" for name, id_ in ids["sources"].items()]
    lines += [f"{id_}[({_label(name)})]" for name, id_ in ids["receivers"].items()]
    for route in outline["routes"]:
        classes, remark = route["classes"], " (filtered)" if route["filtered"] else ""
        carried = (", ".join(classes) if len(classes) <= 5 else f"{len(classes)} classes") + remark
        lines.append(f"{ids['sources'][route['source']]} -->|{_label(carried)}| {ids['receivers'][route['receiver']]}")
    lines.append('subgraph references["Who refers to whom"]')
    for name, id_ in ids["classes"].items():
        lines.append(f"  {id_}[{_label(name)}]")
        lines += [f"  {id_} -.-> {ids['classes'][parent]}" for parent in outline["classes"][name]["parents"]]
    return "\n  ".join(["flowchart LR", *lines, "end"])
