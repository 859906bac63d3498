"""LLVM IR to machine code, through llvmlite."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite
from llvmlite import binding

from fuser.debug.dump import dump
from fuser.errors import CompileError
from fuser.ir.launch import Binary, Source
from fuser.options import Options
from fuser.runtime.llvm import exclusively
from fuser.targets.cpu.description import Cpu

# LLVM would otherwise halve the vectors on some CPUs that have AVX-512.
_WIDE_VECTORS = "-prefer-256-bit"


@cache
def _machine(triple: str, name: str, features: str, level: int) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(triple)
    return target.create_target_machine(name, features, level, reloc="pic", codemodel="small")


@contextmanager
def _without_vector_combine() -> Iterator[None]:
    """LLVM 22's pass aborts the process on some valid code, such as one lane of a shuffled select.

    The switch is global, and Numba may share this LLVM, so it is set back."""
    binding.set_option("fuser", "--disable-vector-combine=true")
    try:
        yield
    finally:
        binding.set_option("fuser", "--disable-vector-combine=false")


class Llvm:
    """A `Compiler` for one CPU. A binary's code is an object file."""

    name, suffix = "llvm", ".ll"

    def __init__(self, cpu: Cpu, options: Options) -> None:
        self.cpu, self.options = cpu, options
        features = [f"+{name}" for name in sorted(cpu.features)]
        if cpu.has_masks:
            features.append(_WIDE_VECTORS)
        self._machine = (cpu.triple, cpu.name, ",".join(features), min(options.opt_level, 2))
        self.settings: tuple = (*self._machine, llvmlite.__version__, binding.llvm_version_info)

    def _optimized(self, text: str) -> tuple[binding.TargetMachine, binding.ModuleRef]:
        machine = _machine(*self._machine)
        # In a context of its own, so that its constants are freed with it.
        module = binding.parse_assembly(text, binding.create_context())
        module.triple, module.data_layout = self.cpu.triple, str(machine.target_data)
        module.verify()
        tuning = binding.create_pipeline_tuning_options(speed_level=self._machine[-1])
        # The schedule decides these.
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        passes = binding.create_pass_builder(machine, tuning)
        with _without_vector_combine():
            passes.getModulePassManager().run(module, passes)
        return machine, module

    def compile(self, source: Source) -> Binary:
        with exclusively():
            try:
                machine, module = self._optimized(source.text)
            except RuntimeError as error:
                raise CompileError(f"LLVM rejected {source.name}: {error}") from None
            return Binary(source.name, source.text, "", machine.emit_object(module), 0, 0)

    def assembly(self, binary: Binary) -> str:
        with exclusively():
            machine, module = self._optimized(binary.source)
            return machine.emit_assembly(module)

    def dump(self, source: Source, result: Binary | Exception) -> None:
        if isinstance(result, Exception):
            dump(self.options, "llvm", f"{source.name}, which didn't compile", lambda: source.text)
        else:
            dump(self.options, "llvm", result.name, lambda: result.source)
            dump(
                self.options, "assembly", f"{result.name}, for {self.cpu.name}", lambda: self.assembly(result)
            )
