"""What `abreast run --replace-trainer` starts. The other ranks run the same command."""

import sys

from abreast.integrations.script import replacement_from, run_script

end = sys.argv.index("--")
run_script(replacement_from(sys.argv[2:end]), sys.argv[end + 1 :], seed=int(sys.argv[1]))
