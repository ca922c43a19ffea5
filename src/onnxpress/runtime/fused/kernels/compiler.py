"""JIT-compile kernels to machine code, with a disk cache. Only this module uses llvmlite."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.disk.cache import keep, recall
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.fused.kernels.code import Code
from onnxpress.runtime.fused.kernels.instruction_sets import INSTRUCTION_SETS, InstructionSet

INSTRUCTIONS_VARIABLE = "ONNXPRESS_INSTRUCTIONS"
_addresses: dict[str, int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child that was forked while LLVM worked would wait for its lock for ever
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class UnavailableError(OnnxpressError):
    """The fused engine cannot run here. The message can follow the word "because"."""


@functools.cache
def _llvm() -> Any:
    try:
        import llvmlite.binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
    except ImportError:
        raise UnavailableError("llvmlite is not installed, which the extra `fast` would bring") from None
    except OSError as error:
        raise UnavailableError(f"llvmlite cannot make code on this system ({first_line(error)})") from None
    return llvm


@functools.cache
def runnable() -> tuple[InstructionSet, ...]:
    """Return the instruction sets that this CPU supports, the fastest first."""
    features = {}
    with contextlib.suppress(RuntimeError):  # LLVM cannot list the CPU's features on every system
        features = dict(_llvm().get_host_cpu_features())
    # On Arm, LLVM lists only a few features, so ask NumPy.
    known: Any = np.show_config(mode="dicts")["SIMD Extensions"]
    features["dotprod"] = "ASIMDDP" in (*known.get("baseline", ()), *known.get("found", ()))
    return tuple(row for row in INSTRUCTION_SETS if all(map(features.get, row.features)))


def chosen_instructions() -> InstructionSet:
    named = os.environ.get(INSTRUCTIONS_VARIABLE, "")
    for row in runnable():
        suits = not row.processors or _llvm().get_host_cpu_name() in row.processors
        if named.upper() == row.name.upper() or (suits and not named):
            return row
    if named:
        raise UnavailableError(f"{INSTRUCTIONS_VARIABLE} names {named!r}, which this processor does not have")
    raise UnavailableError(f"this processor has none of {', '.join(row.name for row in INSTRUCTION_SETS)}")


def why_unavailable() -> str:
    try:
        chosen_instructions()
    except UnavailableError as error:
        return str(error)
    return ""


@functools.cache
def fingerprint(instructions: InstructionSet) -> str:
    """Return a cache key that changes with anything that could change the machine code or how it is called."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return f"{source} {_llvm().llvm_version_info} {_llvm().get_process_triple()} {instructions.name}"


def compiled(description: str, instructions: InstructionSet, write: Callable[[Code], None]) -> int:
    """Compile the function that `write` emits, and return its address. `description` is the cache key for its code."""
    key = f"{fingerprint(instructions)} {description}"
    name = f"kernel_{hashlib.sha256(key.encode()).hexdigest()}"
    with _lock:
        if name not in _addresses:
            if (content := recall(key)) is None:
                write(code := Code(instructions))
                keep(key, content := _object_file(code.text(name), instructions))
            _loader().add_object_file(_llvm().ObjectFileRef.from_data(content))
            _loader().finalize_object()
            _addresses[name] = _loader().get_function_address(name)
        return _addresses[name]


def _machine(instructions: InstructionSet | None) -> Any:
    """Return a target machine for a generic CPU with these instructions, so the code runs on any CPU that has them."""
    features = ",".join(f"+{feature}" for feature in instructions.features) if instructions else ""
    target = _llvm().Target.from_triple(_llvm().get_process_triple())
    return target.create_target_machine(features=features, opt=2, reloc="pic", codemodel="small", jit=True)


def _object_file(text: str, instructions: InstructionSet) -> bytes:
    llvm, machine = _llvm(), _machine(instructions)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()  # LLVM would end the process on IR that is not valid
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _loader() -> Any:
    """Return the JIT engine, which holds the code of all kernels until the process ends."""
    return _llvm().create_mcjit_compiler(_llvm().parse_assembly(""), _machine(None))
