"""One run of a check. The other ranks run the same command."""

import json
import sys

from abreast.integrations.check.trial import Trial
from abreast.integrations.script import parse_options, run_script

end = sys.argv.index("--")
run_script(Trial(parse_options(sys.argv[2:end]), **json.loads(sys.argv[1])), sys.argv[end + 1 :], seed=0)
