import json
from enum import StrEnum
from typing import Annotated

import typer

from layerscope._render import screen_width
from layerscope._render.blocks import Facts
from layerscope._render.terminal import Terminal


class FormatName(StrEnum):
    table = "table"
    json = "json"


def command(
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Also connect to adb[:SERIAL] or ssh:HOST and examine it."
        ),
    ] = None,
    format: Annotated[
        FormatName, typer.Option(help="The format of standard output.")
    ] = FormatName.table,
) -> None:
    """List the runtimes and devices that are usable here, and how to get the others."""
    from layerscope._api.doctor import Item, doctor
    from layerscope._request.target import parse_list

    def line(item: Item) -> tuple[str, str]:
        said = ". ".join(filter(None, (item.detail, item.remedy)))
        return f"{'yes' if item.usable else 'no':<3}  {item.name}", said or "ready"

    asked = parse_list(device)
    groups = doctor(asked)
    if format == FormatName.json:
        print(json.dumps({key: [one._asdict() for one in items] for key, items in groups.items()}))
    else:
        blocks = (Facts.of(key.title(), *map(line, items)) for key, items in groups.items())
        print(Terminal(screen_width()).draw(blocks))
    if any(item.name in asked and not item.usable for item in groups["devices"]):
        raise typer.Exit(3)
