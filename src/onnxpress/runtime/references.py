"""Store a few inputs with the original model's answers, so that a bundle can be checked without PyTorch.

They are always built-in or dummy inputs, never the user's, since a bundle gets published.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.json_files import write_json
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array

_FOLDER, _INPUTS, _ARRAYS = "reference", "inputs.json", "arrays.npz"


def is_reference(name: str) -> bool:
    return name.startswith(f"{_FOLDER}/")


def write_references(bundle: Path, answers: Sequence[Answer]) -> None:
    folder = bundle / _FOLDER
    folder.mkdir()
    records: list[dict[str, object]] = []
    arrays: dict[str, Array] = {}
    for index, answer in enumerate(answers):
        sample, feed = answer.sample, answer.sample.feed or {}
        if sample.image is not None:
            open_image(sample.image).save(folder / f"{index}.png")
        recording = None if sample.audio is None else open_audio(sample.audio)
        if recording is not None:
            arrays[f"audio_{index}"] = recording.waveform
        records.append(
            {
                "text": sample.text,
                "text_pair": sample.text_pair,
                "image": sample.image is not None,
                "inputs": list(feed),
                **({"sampling_rate": recording.rate} if recording else {}),
                **({"is_query": True} if sample.is_query else {}),
                **({} if sample.continuation is None else {"continuation": sample.continuation}),
            }
        )
        arrays[f"answer_{index}"] = answer.values
        arrays |= {f"input_{index}_{place}": array for place, array in enumerate(feed.values())}
    write_json(folder / _INPUTS, records)
    with zipfile.ZipFile(folder / _ARRAYS, "w") as archive:  # like np.savez, but without timestamps, to be reproducible
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                np.save(file, array, allow_pickle=False)


def read_references(bundle: Path) -> list[tuple[Sample, Array]]:
    folder = bundle / _FOLDER
    try:
        with np.load(folder / _ARRAYS, allow_pickle=False) as arrays:
            return [
                (
                    Sample(
                        record["text"],
                        record["text_pair"],
                        folder / f"{index}.png" if record["image"] else None,
                        {name: arrays[f"input_{index}_{place}"] for place, name in enumerate(record["inputs"])} or None,
                        Recording(arrays[f"audio_{index}"], rate) if (rate := record.get("sampling_rate")) else None,
                        is_query=bool(record.get("is_query")),
                        continuation=tuple(map(int, record["continuation"])) if "continuation" in record else None,
                    ),
                    arrays[f"answer_{index}"],
                )
                for index, record in enumerate(json.loads((folder / _INPUTS).read_bytes()))
            ]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise OnnxpressError(
            f"The reference answers in {folder} are damaged ({first_line(error)}). Copy or build the bundle again."
        ) from error
