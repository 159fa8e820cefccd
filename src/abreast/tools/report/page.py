"""The page. It needs no network, and all that comes from a run is escaped."""

import html
import math
from collections.abc import Iterable, Sequence

from plotly import graph_objects, offline
from plotly.colors import qualitative

from abreast.tools.report.record import KINDS, Record, findings

_MOST_POINTS, _MOST_ROWS = 2000, 200
_LINES = {"steps": "solid", "epoch": "dot"}
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2433; max-width: 1180px; margin: 1.5em auto; padding: 0 1em }
h1, h2, h3, td, th, figcaption { overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #d5dae3; margin: 1.2em 0 .5em }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(360px, 100%), 1fr)); gap: 1em }
figure { margin: 0 } figcaption { font-weight: 600 }
table { border-collapse: collapse } td, th { text-align: left; padding: .15em 1.5em .15em 0; vertical-align: top }
tr + tr { border-top: 1px solid #eef0f4 } .differs { background: #fff5d6 }
"""
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"


def page_for(records: Sequence[Record]) -> str:
    title = html.escape(", ".join(record.name for record in records[:4]) + (" and more" if records[4:] else ""))
    return (
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<style>{_STYLE}</style><script>{offline.get_plotlyjs()}</script></head><body><h1>{title}</h1>"
        f"<h2>Curves</h2>{_curves(records)}{''.join(map(_section, records))}<h2>Settings</h2>{_settings(records)}"
        "</body></html>"
    )


def _curves(records: Sequence[Record]) -> str:
    figures: dict[str, graph_objects.Figure] = {}
    for number, record in enumerate(records):
        for (name, span), points in record.curves().items():
            steps, values = zip(*_thinned(points), strict=True)
            figures.setdefault(name, graph_objects.Figure()).add_scatter(
                x=steps,
                y=[value if math.isfinite(value) else None for value in values],
                # Plotly reads tags in its labels too.
                name=html.escape(f"{record.name}, {span}" if len(records) > 1 else span, quote=False),
                mode="lines" if len(points) > 30 else "lines+markers",
                line={"color": qualitative.D3[number % len(qualitative.D3)], "dash": _LINES.get(span, "solid")},
            )
        restarts = [event["step"] for event in record.events if event["event"] == "start"][1 : _MOST_ROWS // 10]
        for figure in figures.values() if len(records) == 1 else ():
            for step in restarts:
                figure.add_vline(step, line={"color": "#999", "dash": "dash", "width": 1})
    if not figures:
        return "<p>No metrics are in these folders. They come from the JSONLinesLogger or the CSVLogger.</p>"
    charts = (
        f"<figure><figcaption>{html.escape(name)}</figcaption>{_chart(figure.update_xaxes(title='step'), 270)}</figure>"
        for name, figure in figures.items()
    )
    return f'<div class="charts">{"".join(charts)}</div>'


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Downsample a curve to the minimum and the maximum of each interval, so that a spike still shows."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    if size <= 2:
        return points
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(each, key=lambda point: point[1]) for each in stretches for pick in (min, max)} | {points[-1]})


def _section(record: Record) -> str:
    parts = [f"<h2>{html.escape(record.name)}</h2>"]
    if times := record.times():
        figure = graph_objects.Figure(
            layout={"barmode": "stack", "xaxis_title": "seconds", "legend_traceorder": "normal"}
        )
        for kind, color in zip(KINDS, ("#e69f00", "#0072b2", "#b8bfcc"), strict=True):
            ranks = [f"rank {rank}" for rank in range(len(times))]
            figure.add_bar(y=ranks, x=[own[kind] for own in times], name=kind, orientation="h", marker_color=color)
        parts += ["<h3>Where the time went</h3>", *(f"<p>{html.escape(text)}</p>" for text in findings(times))]
        parts.append(_chart(figure.update_yaxes(autorange="reversed"), min(700, 100 + 26 * len(times))))
    parts += ["<h3>Starts and skipped steps</h3>", _table(["time", "step", ""], record.history())]
    parts += ["<h3>Checkpoints</h3>", _table(["folder", "saved", "size", ""], record.checkpoints())]
    return "".join(parts)


def _settings(records: Sequence[Record]) -> str:
    names = dict.fromkeys(name for record in records for name, value in record.settings.items() if value is not None)
    rows = [[name, *(str(record.settings.get(name, "")) for record in records)] for name in names]
    rows.sort(key=lambda row: len(set(row[1:])) == 1)
    return _table(["", *(record.name for record in records)], rows, marks_differences=True)


def _table(headings: list[str], rows: Iterable[list[str]], *, marks_differences: bool = False) -> str:
    def line(cells: list[str], tag: str) -> str:
        mark = ' class="differs"' if marks_differences and tag == "td" and len(set(cells[1:])) > 1 else ""
        return f"<tr{mark}>{''.join(f'<{tag}>{html.escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    body = [line(row, "td") for row in rows]
    note = f"<p>The last {_MOST_ROWS} of {len(body):,}.</p>" if len(body) > _MOST_ROWS else ""
    return f"{note}<table>{line(headings, 'th')}{''.join(body[-_MOST_ROWS:])}</table>" if body else "<p>None.</p>"


def _chart(figure: graph_objects.Figure, height: int) -> str:
    legend = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"}
    margin = {"l": 55, "r": 10, "t": 30, "b": 40}
    figure.update_layout(template="plotly_white", height=height, margin=margin, legend=legend, showlegend=True)
    return str(figure.to_html(full_html=False, include_plotlyjs=False, config={"displayModeBar": False}))
