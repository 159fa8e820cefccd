"""The report in a real Chromium."""

import html
import re
import subprocess

from logged import ODD_NAME, TEXT, crash_and_resume, troubled

from abreast.cli import main
from abreast.loggers import JSONLinesLogger
from abreast.testing import run_ranks


def test_the_page_draws_its_charts_offline_and_users_text_stays_text(tmp_path):
    other = "<img src=x onerror=document.title=1>"
    run_ranks(troubled, 2, tmp_path / other, "straggler")
    crash_and_resume(JSONLinesLogger)
    main(["report", "runs/run-001", other])
    flags = "--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--no-first-run"
    flags += "--disable-component-update", "--enable-logging=stderr", f"--user-data-dir={tmp_path}/profile"
    command = "chromium", *flags, "--virtual-time-budget=5000", "--dump-dom", (tmp_path / "report.html").as_uri()
    shown = subprocess.run(command, capture_output=True, text=True, timeout=200, check=True)
    page = re.sub(r"<script\b.*?</script>", "", shown.stdout, flags=re.DOTALL)
    # An error in a script, or a request that the page's policy has blocked.
    assert not [line for line in shown.stderr.splitlines() if "CONSOLE" in line and "source: chrome" not in line]
    # Four names, and each run's times.
    assert page.count('js-plotly-plot"') == 6
    assert page.count('class="trace scatter') == 12
    markup = re.sub(r'="[^"]*"', "", page)
    assert not re.search(r"<(img|b)\b", markup)
    text = html.unescape(re.sub(r"<[^>]*>", "", markup))
    assert all(part in text for part in (other, ODD_NAME, TEXT.partition("onerror")[0], "Rank 1 is a straggler"))
