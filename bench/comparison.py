"""What federation and privacy cost, by `dopafed compare`.

python bench/comparison.py DATA_FOLDER [--only NAME]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

CASES = {
    "even": ("aptos",),
    "three": ("aptos", "--hospitals", "3", "--epsilon", "1,3"),
    "thirty": ("aptos", "--hospitals", "30", "--epsilon", "1,3"),
    "dirichlet": ("aptos", "--partition", "dirichlet:0.3", "--epsilon", "1,3"),
    "body-part": ("fracture", "--partition", "column:body_part", "--epsilon", "1,3"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--out", type=Path, help="Where to keep each case's files.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (study := Path(scratch, "study.toml")).write_text('model.layers = "last"')
        for name, (data, *flags) in CASES.items():
            if arguments.only in (None, name):
                print(f"\n{data} {' '.join(flags)}", flush=True)
                out = Path(arguments.out or scratch, name)
                subprocess.run(
                    [
                        sys.executable,
                        "-m",
                        "dopafed",
                        "compare",
                        arguments.data / data,
                        "--study",
                        study,
                        "--out",
                        out,
                        *flags,
                    ],
                    check=True,
                )


if __name__ == "__main__":
    main()
