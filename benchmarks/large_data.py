"""Compare a run's start on a very large training set with its start on 500 rows.

usage: .venv/bin/python benchmarks/large_data.py [parquet|jsonl|csv ...] [--rows N]

The rows are distinct, and are as long as those of DAPO-Math-17k. Each run takes one tiny step with SmolLM2-135M, and
the large one begins with no cached copy. It needs about 3 GB of room under TMPDIR.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = ("find", "the", "least", "integer", "such", "that", "triangle", "sum", "of", "roots", "is", "prime", "let")
PIECE_ROWS = 100_000
FEW_ROWS = 500


def pieces(rows: int) -> Iterator[list[dict[str, Any]]]:
    """Yield rows in verl's schema."""
    draws = random.Random(0)
    texts = [" ".join(draws.choices(WORDS, k=draws.randrange(50, 130))) for _ in range(10_000)]
    for start in range(0, rows, PIECE_ROWS):
        yield [
            {
                "data_source": "math_dapo",
                "prompt": [{"role": "user", "content": f"Problem {number}: {draws.choice(texts)}"}],
                "reward_model": {"style": "rule", "ground_truth": str(number % 1000)},
                "extra_info": {"index": f"{number:032x}"},
            }
            for number in range(start, min(rows, start + PIECE_ROWS))
        ]


def write(file: Path, rows: int) -> None:
    if file.suffix == ".parquet":
        pq.write_table(pa.concat_tables(map(pa.Table.from_pylist, pieces(rows))), file)
        return
    every_row = (row for piece in pieces(rows) for row in piece)
    with file.open("w", encoding="utf-8", newline="") as stream:
        if file.suffix == ".jsonl":
            stream.writelines(f"{json.dumps(row)}\n" for row in every_row)
        else:
            table = csv.writer(stream)
            table.writerow(["question", "answer"])
            table.writerows([row["prompt"][0]["content"], row["reward_model"]["ground_truth"]] for row in every_row)


def measure(suffix: str, rows: int) -> tuple[float, float]:
    """Return the seconds until a run of one step has ended, and its peak resident memory in GB."""
    with tempfile.TemporaryDirectory(prefix="triga-benchmark-") as folder:
        file = Path(folder, f"train.{suffix}")
        # In a process of its own, since a child's peak memory begins at its parent's.
        subprocess.run([sys.executable, __file__, "--write", str(file), "--rows", str(rows)], check=True)
        command = [sys.executable, "-m", "triga", "train", "math_grpo", f"policy.path={MODEL}", f"data.train={file}"]
        command += ["policy.lora_rank=2", "rollout.groups=1", "rollout.group_size=2", "rollout.max_new_tokens=2"]
        command += ["run.steps=1", "run.eval_every=0", f"run.dir={folder}/run"]
        home = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        started = time.perf_counter()
        process = subprocess.Popen(
            command, env=os.environ | {"XDG_CACHE_HOME": folder, "HF_HOME": home}, stdout=sys.stderr
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"the run on {rows} rows of {suffix} failed.")
        return time.perf_counter() - started, usage.ru_maxrss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["parquet"])
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(options.write, options.rows)
        return
    print("| Rows | Format | To the end of step 1 | Peak memory |\n|---|---|---|---|")
    for suffix, rows in [("parquet", FEW_ROWS), *((suffix, options.rows) for suffix in options.formats)]:
        seconds, gigabytes = measure(suffix, rows)
        print(f"| {rows:,} | {suffix} | {seconds:.0f} s | {gigabytes:.2f} GB |", flush=True)


if __name__ == "__main__":
    main()
