"""Two pull requests: a harmless one passes, and one that adds a buffer fails at its line."""

import sys

from benchmarks.pull_request import repository
from tests.ascend.checkout import Edit, check_out
from tests.project import ROOT

FOLDER = ROOT / "reports/demo-compare"


def main() -> int:
    clone, markdown = FOLDER / "vllm-ascend", FOLDER / "report.md"
    repository.make(clone)

    print("\n== A pull request that adds a comment passes ==", flush=True)
    check_out(clone, Edit(repository.BUFFER.file, repository.BUFFER.old, "# A comment.\n{}"))
    if status := repository.compare(clone):
        return status

    print("\n== One that adds a buffer of 256 MiB fails ==", flush=True)
    [line] = check_out(clone, repository.BUFFER)
    status = repository.compare(clone, f"--markdown={markdown}", f"--html={FOLDER}/report.html")
    if status != 1 or f"{line} in " not in markdown.read_text(encoding="utf-8"):
        print(f"The comparison did not fail at {line}.")
        return 1
    print(f"\nThe gate named {line}. Open {FOLDER.relative_to(ROOT)}/report.html.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
