"""An embedder behind `onnxpress serve` against `load`, under overload, and in bulk. All of it stays on loopback.

python -m benchmarks.serving out/embedder --data texts.jsonl
"""

from __future__ import annotations

import argparse
import asyncio
import base64
import contextlib
import itertools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil

import onnxpress

_HOST, _SAME_VECTOR = "127.0.0.1", 2e-3
_COMMAND = (sys.executable, "-m", "onnxpress")
Reply = tuple[int, bytes]  # a status and a body


class Client:
    """One kept connection. A full HTTP client would cost as much as the server, on a machine that they share."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self.writer = reader, writer

    async def embed(self, texts: Sequence[str]) -> Reply:
        body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {_HOST}\r\nContent-Type: application/json\r\n"
        self.writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        length = int(reply.partition(b"content-length:")[2].split()[0])
        return int(reply.split()[1]), await self._reader.readexactly(length)


@contextlib.contextmanager
def serving(bundle: Path, *flags: str) -> Iterator[tuple[int, psutil.Process]]:
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    words = [*_COMMAND, "serve", str(bundle), "--port", str(port), "--threads", "1", *flags]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection((_HOST, port)):
                    break
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def send(port: int, requests: Sequence[Sequence[str]], clients: int) -> tuple[float, list[Reply]]:
    """The seconds that they all take, and their replies in order."""
    waiting, replies = iter(enumerate(requests)), {}

    async def work() -> None:
        client = Client(*await asyncio.open_connection(_HOST, port))
        for number, texts in waiting:
            replies[number] = await client.embed(texts)
            if replies[number][0] == 429:
                client.writer.close()
                await asyncio.sleep(0.05)
                client = Client(*await asyncio.open_connection(_HOST, port))
        client.writer.close()

    async def together() -> None:
        await asyncio.gather(*(work() for _ in range(clients)))

    start = time.perf_counter()
    asyncio.run(together())
    return time.perf_counter() - start, [replies[number] for number in range(len(requests))]


def wrong_answers(replies: Sequence[Reply], expected: Sequence[np.ndarray]) -> int:
    def vectors(body: bytes) -> np.ndarray:
        return np.array([np.frombuffer(base64.b64decode(row["embedding"]), "<f4") for row in json.loads(body)["data"]])

    pairs = zip(replies, expected, strict=True)
    return sum(np.abs(vectors(body) - right).max() > _SAME_VECTOR for (status, body), right in pairs if status == 200)


def race(bundle: Path, texts: Sequence[str], rounds: int) -> Iterator[str]:
    model, singles = onnxpress.load(bundle, threads=1), [[text] for text in texts]
    groups = [texts[start : start + 16] for start in range(0, len(texts), 16)]
    expected = model.embed(texts)
    by_group = np.split(expected, range(16, len(texts), 16))

    def loaded(requests: Sequence[Sequence[str]]) -> float:
        start = time.perf_counter()
        for request in requests:
            model(request)
        return time.perf_counter() - start

    with serving(bundle) as (port, _), serving(bundle, "--batch-tokens", "0") as (unpooled, _):
        runs, wrong = [], 0
        for _ in range(rounds):  # in turns, so that a slow spell of the machine falls on both sides of a ratio
            (many, replies), (pooled, answers) = send(port, groups, 8), send(port, singles, 32)
            wrong += wrong_answers(replies, by_group) + wrong_answers(answers, expected[:, None])
            lone = statistics.median(
                send(port, singles[at : at + 20], 1)[0] - loaded(singles[at : at + 20]) for at in range(0, 200, 20)
            )
            runs.append((many, loaded([texts]), pooled, send(unpooled, singles, 32)[0], lone / 20))
    many, direct, pooled, apart, _ = len(texts) / np.min(runs, axis=0)
    yield f"| 8 clients, 16 texts a request | {many:.0f} texts a second, {many / direct:.2f} of `load`'s {direct:.0f} |"
    yield f"| 32 clients, one text each | {pooled:.0f} a second, {pooled / apart:.2f} times the {apart:.0f} unpooled |"
    yield f"| A lone request | {1e3 * np.median(runs, axis=0)[-1]:.1f} ms more than `load` |"

    with serving(bundle, "--max-queue", "16") as (port, server):
        statuses, sizes = Counter[int](), []
        for _ in range(6):
            replies = send(port, groups * 10, 100)[1]
            statuses.update(status for status, _ in replies)
            wrong += wrong_answers(replies, by_group * 10)
            sizes.append(server.memory_info().rss // 10**6)
    counts = ", ".join(f"{count:,} x {status}" for status, count in sorted(statuses.items()))
    yield f"| 100 clients, `--max-queue 16` | {counts}; MB after each wave: {', '.join(map(str, sizes))} |"
    yield f"| Answers that differ from `load`'s | {wrong} |"


def bulk(bundle: Path, texts: Sequence[str], rows: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "texts.jsonl")
        lines = (json.dumps({"text": text}) + "\n" for text in itertools.islice(itertools.cycle(texts), rows))
        data.write_text("".join(lines), encoding="utf-8")
        words = [*_COMMAND, "run", str(bundle), "--data", str(data), "-o", f"{scratch}/out.parquet", "--threads", "1"]
        process, peak = psutil.Popen(words, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.05)
        if process.returncode:
            raise SystemExit("The bulk run failed.")
    return f"| `run --data` on {rows:,} rows, to Parquet | a peak of {peak // 10**6} MB |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with a `text`; the first 512 are used")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["http", "bulk"])
    options = parser.parse_args()
    with options.data.open(encoding="utf-8") as lines:
        texts = [json.loads(line)["text"] for line in itertools.islice(lines, 512)]
    print("| Load | Result |\n| --- | --- |")
    for line in race(options.bundle, texts, options.rounds) if options.only != "bulk" else ():
        print(line, flush=True)
    for rows in (10_000, 100_000) if options.only != "http" else ():
        print(bulk(options.bundle, texts, rows), flush=True)


if __name__ == "__main__":
    main()
