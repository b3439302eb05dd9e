"""The text boxes, tables, charts and SmartArt that Word, PowerPoint and Excel share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from outrider.corpus.readers.content import Block
from outrider.corpus.readers.formulas import office_formula
from outrider.corpus.readers.markup import Element, attribute, name_of, whole
from outrider.corpus.readers.notation import Look, write_number
from outrider.corpus.readers.number_formats import shown_serial
from outrider.corpus.readers.paragraphs import is_typewriter
from outrider.corpus.readers.tables import CONTINUED, Cell, table_blocks

_COUNTERS = {"alphaLc": "a", "alphaUc": "A", "romanLc": "i", "romanUc": "I"}
_SYMBOL_CODES = re.compile("([\uf020-\uf0ff]+)")


def text_blocks(body: Element, warnings: set[str]) -> Iterator[Block]:
    counts: dict[int, int] = {}
    for paragraph in body.iterchildren("{*}p"):
        text = "".join(_run(run, warnings) for run in paragraph)
        if not text.strip():
            continue
        depth, rule = (
            whole(attribute(paragraph.find("{*}pPr"), "lvl"), 0),
            paragraph.find("{*}pPr/{*}buAutoNum"),
        )
        counts = {level: count for level, count in counts.items() if level < depth + (rule is not None)}
        if rule is not None:
            counts[depth] = counts.get(depth, whole(rule.get("startAt")) - 1) + 1
            kind = rule.get("type", "")
            number = write_number(counts[depth], _COUNTERS.get(kind[:7], "1"))
            text = f"{'(' * ('Both' in kind)}{number}{')' if 'Paren' in kind else '.'} {text}"
        fonts = [attribute(run.find("{*}rPr/{*}latin"), "typeface") for run in paragraph.iterchildren("{*}r")]
        yield Block(text, is_code=bool(fonts) and all(is_typewriter(font or "") for font in fonts))


def graphic_blocks(
    graphic: Element, part: Callable[[str | None], Element], warnings: set[str]
) -> list[Block]:
    """Read a table, a chart or SmartArt. `part` finds the XML that an id refers to."""
    match name_of(graphic):
        case "tbl":
            rows = graphic.iterchildren("{*}tr")
            return table_blocks([list(_cells(row, warnings)) for row in rows])
        case "chart":
            return list(_chart(part(attribute(graphic, "id")), warnings))
        case "relIds":
            return list(_diagram(part(attribute(graphic, "dm")), warnings))
    return []


def _run(run: Element, warnings: set[str]) -> str:
    name = name_of(run)
    if name == "br":
        return "\n"
    if name == "m":
        return office_formula(run)
    if name == "AlternateContent":
        return "".join(_run(inner, warnings) for inner in run[0])
    if name not in ("r", "fld") or run.get("type") == "slidenum":
        return ""
    properties = run.find("{*}rPr")
    rise = float((attribute(properties, "baseline") or "0").rstrip("%"))
    is_struck = attribute(properties, "strike") not in (None, "noStrike")
    font, symbols = (
        attribute(run.find(f"{{*}}rPr/{{*}}{key}"), "typeface") or "" for key in ("latin", "sym")
    )
    # Only the codes from 0xF020 are set in the run's symbol font.
    return "".join(
        Look(False, is_struck, (rise > 0) - (rise < 0), symbols or font if at % 2 else font).show(
            text, warnings
        )
        for at, text in enumerate(_SYMBOL_CODES.split(run.findtext("{*}t") or ""))
    )


def _joined(body: Element | None, warnings: set[str]) -> str:
    return "" if body is None else " ".join(block.text for block in text_blocks(body, warnings))


def _cells(row: Element, warnings: set[str]) -> Iterator[Cell]:
    for cell in row.iterchildren("{*}tc"):
        if cell.get("hMerge") not in ("1", "true"):
            down = CONTINUED if cell.get("vMerge") in ("1", "true") else 1
            yield Cell(_joined(cell.find("{*}txBody"), warnings), whole(cell.get("gridSpan")), down)


def _chart(chart: Element, warnings: set[str]) -> Iterator[Block]:
    """Give the titles, and then the figures as a table with a column for each series."""
    for title in chart.iter("{*}title"):
        yield Block(_joined(title.find(".//{*}rich"), warnings) or title.findtext(".//{*}v") or "")
    tables: dict[tuple[str, ...], list[tuple[str, dict[int, str]]]] = defaultdict(list)
    for series in chart.iter("{*}ser"):
        labels, values = _points(series, "cat", "xVal"), _points(series, "val", "yVal")
        names = tuple(labels.get(at, "") for at in sorted(labels | values))
        column = dict(enumerate(values.get(at, "") for at in sorted(labels | values)))
        tables[names].append((series.findtext("{*}tx//{*}v") or "", column))
    for names, columns in tables.items():
        rows = [[name, *(values[at] for _, values in columns)] for at, name in enumerate(names)]
        yield from table_blocks(
            [list(map(Cell, row)) for row in [["", *(n for n, _ in columns)], *rows]], True
        )


def _points(series: Element, *names: str) -> dict[int, str]:
    points: dict[int, str] = {}
    for holder in series.iterchildren(*(f"{{*}}{name}" for name in names)):
        style = holder.findtext(".//{*}formatCode")
        for point in holder.iter("{*}pt"):
            text, at = point.findtext("{*}v") or "", whole(point.get("idx"), 0)
            with suppress(ValueError):
                text = shown_serial(float(text), point.get("formatCode", style)) if style else text
            points[at] = f"{text} {points.get(at, '')}".strip()
    return points


def _diagram(model: Element, warnings: set[str]) -> Iterator[Block]:
    """The file lists the boxes in the order in which they were made, and their places apart."""
    texts = {point.get("modelId"): point.find("{*}t") for point in model.iter("{*}pt")}
    below: dict[str | None, list[str | None]] = defaultdict(list)
    for link in sorted(model.iter("{*}cxn"), key=lambda link: whole(link.get("srcOrd"), 0)):
        if link.get("type", "parOf") == "parOf":
            below[link.get("srcId")].append(link.get("destId"))
    waiting = list(texts)[::-1]
    while waiting:
        if (id := waiting.pop()) in texts:
            yield Block(_joined(texts.pop(id), warnings))
            waiting += below[id][::-1]
