#!/usr/bin/env python3
"""Time Redpoll and llama.cpp on the same GGUF files, in alternating runs, and print medians.

    scripts/compare.py --llama-cpp llama.cpp/build/bin model-Q4_0.gguf model-Q8_0.gguf

Build llama.cpp's llama-bench and llama-batched-bench with -DGGML_NATIVE=ON, and Redpoll with
`cargo build --release`. Nothing else should be running.
"""

import argparse
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Batches are timed after a short prompt, because only their decoding is reported.
BATCH_PROMPT = 8


@dataclass(frozen=True)
class Result:
    model: str
    test: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def json_lines(*command: object) -> list[dict[str, Any]]:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        sys.exit(f"cannot run {words[0]}: {error}")
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def redpoll(args: argparse.Namespace, model: Path, batch: int) -> dict[str, float]:
    prompt = args.prompt if batch == 1 else BATCH_PROMPT
    sizes = [
        "--prompt",
        prompt,
        "--generate",
        args.generate,
        "--batch",
        batch,
        "--threads",
        args.threads,
    ]
    (report,) = json_lines(args.redpoll, "bench", model, *sizes, "--repeat", 1, "--json")
    if batch == 1:
        return {"prefill": report["prefill_tok_s"], "decode": report["decode_tok_s"]}
    return {f"decode, {batch} sequences": report["decode_tok_s"]}


def llama_cpp(args: argparse.Namespace, model: Path, batch: int) -> dict[str, float]:
    if batch == 1 and not args.after_prompt:
        sizes = ["-p", args.prompt, "-n", args.generate, "-t", args.threads, "-r", 1]
        prefill, decode = json_lines(args.llama_cpp / "llama-bench", "-m", model, *sizes, "-o", "jsonl")
        return {"prefill": prefill["avg_ts"], "decode": decode["avg_ts"]}
    prompt = args.prompt if batch == 1 else BATCH_PROMPT
    context = batch * (prompt + args.generate + 256)
    sizes = [
        "-npp",
        prompt,
        "-ntg",
        args.generate,
        "-npl",
        batch,
        "-c",
        context,
        "-t",
        args.threads,
    ]
    program = args.llama_cpp / "llama-batched-bench"
    (report,) = json_lines(program, "-m", model, *sizes, "--output-format", "jsonl")
    if batch == 1:
        return {"prefill": report["speed_pp"], "decode": report["speed_tg"]}
    return {f"decode, {batch} sequences": report["speed_tg"]}


def compare(args: argparse.Namespace, model: Path, batch: int) -> list[Result]:
    rounds = [(redpoll(args, model, batch), llama_cpp(args, model, batch)) for _ in range(args.rounds)]
    return [
        Result(
            model.stem,
            test,
            statistics.median(ours[test] for ours, _ in rounds),
            statistics.median(theirs[test] for _, theirs in rounds),
        )
        for test in rounds[0][0]
    ]


def chart(results: list[Result]) -> str:
    """A bar for each ratio, with a line at llama.cpp's speed."""
    left, span, step, top = 300, 380, 22, 34
    unit = span / max(1.0, *(result.ratio for result in results))
    width, height = left + span + 60, top + step * len(results) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}"',
        ' font-family="sans-serif" font-size="13">\n<rect width="100%" height="100%" fill="white"/>\n',
    ]
    for row, result in enumerate(results):
        y, length = top + row * step, result.ratio * unit
        colour = "#b3262e" if result.test == "prefill" else "#6b7b8c"
        parts += [
            f'<text x="{left - 8}" y="{y + 13}" text-anchor="end">{escape(result.model)} {result.test}</text>',
            f'<rect x="{left}" y="{y}" width="{length:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{left + length + 5:.0f}" y="{y + 13}">{result.ratio:.2f}×</text>\n',
        ]
    x = round(left + unit)
    parts += [
        f'<line x1="{x}" x2="{x}" y1="{top - 8}" y2="{height - 6}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{x}" y="{top - 14}" text-anchor="middle">llama.cpp</text>\n</svg>\n',
    ]
    return "".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="+", type=Path, metavar="GGUF")
    parser.add_argument(
        "--llama-cpp",
        required=True,
        type=Path,
        metavar="BIN",
        help="llama.cpp's programs",
    )
    parser.add_argument("--redpoll", type=Path, default=ROOT / "target/release/redpoll")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--generate", type=int, default=32)
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="numbers of sequences to time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--after-prompt",
        action="store_true",
        help="have llama.cpp decode after the prompt, as Redpoll does, not from nothing",
    )
    parser.add_argument("--log", type=Path, help="add the results to this JSON Lines file")
    parser.add_argument(
        "--chart",
        type=Path,
        help="draw the results, or the whole log, in this SVG file",
    )
    args = parser.parse_args()

    print("| Model | Test | Redpoll | llama.cpp | Ratio |\n|---|---|--:|--:|--:|")
    results = []
    for model in args.models:
        for batch in args.batch:
            for r in compare(args, model, batch):
                print(
                    f"| {r.model} | {r.test} | {r.ours:.1f} | {r.theirs:.1f} | {r.ratio:.2f}× |",
                    flush=True,
                )
                results.append(r)
    if args.log:
        with args.log.open("a", encoding="utf-8") as log:
            log.writelines(json.dumps(vars(result)) + "\n" for result in results)
        results = [Result(**json.loads(line)) for line in args.log.read_text(encoding="utf-8").splitlines()]
    if args.chart:
        args.chart.write_text(chart(results), encoding="utf-8")


if __name__ == "__main__":
    main()
