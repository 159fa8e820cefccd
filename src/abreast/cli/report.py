"""`abreast report`."""

from importlib.util import find_spec
from pathlib import Path

from abreast.cli.parser import Parser
from abreast.errors import ConfigurationError


def run_report(summary: str, arguments: list[str]) -> None:
    parser = Parser("report", summary)
    parser.add_argument("runs", nargs="*", default=["."], metavar="RUN", help="A run's folder, or one that holds runs.")
    parser.add_argument("-o", "--out", default="report.html", help="The page to write (report.html).")
    options = parser.parse_args(arguments)
    if find_spec("plotly") is None:
        raise ConfigurationError("The report needs plotly. Run: pip install plotly")
    if not options.out.endswith((".html", ".htm")):
        raise ConfigurationError(f"--out must end in .html, and is {options.out}.")
    from abreast.tools.report.page import page_for
    from abreast.tools.report.record import records_in

    records = [record for given in options.runs for record in records_in(given)]
    try:
        Path(options.out).write_text(page_for(records), encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigurationError(f"Cannot write {options.out}: {error.strerror}.") from None
    print(f"Wrote {options.out}, on {len(records)} run(s).")
