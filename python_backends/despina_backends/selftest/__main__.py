"""One job of `despina selftest`, in a process of its own: `RESULT_FILE DEVICE [PATH RUNNER]`."""

import faulthandler
import json
import sys
from pathlib import Path

from despina_backends.selftest.paths import run_path, survey

if __name__ == "__main__":
    faulthandler.enable()
    file, device, *case = sys.argv[1:]
    result = run_path(case[0], case[1], device, Path(file).parent / "model") if case else survey(device)
    Path(file).write_text(json.dumps(result))
