"""What `abreast run --replace-trainer` starts. The other ranks run the same command."""

import sys

from abreast.integrations.script import parse_options, run_script

end = sys.argv.index("--")
run_script(parse_options(sys.argv[1:end]), sys.argv[end + 1 :])
