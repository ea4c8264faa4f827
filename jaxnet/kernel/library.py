"""Compiling the kernel for this processor, once in a process, and registering its handlers with XLA."""

import ctypes
import functools
import os
import platform
import sys
import threading
from typing import Any

import jax
import jaxlib.version

from jaxnet.kernel import ffi
from jaxnet.kernel.all_reduce import write_all_reduce
from jaxnet.kernel.blocks import write_multiply
from jaxnet.kernel.code import Code
from jaxnet.kernel.threads import write_contract, write_count_threads
from jaxnet.kernel.vectors import AVX2, AVX512, Registers, Vectors

_HANDLERS = "contract", "all_reduce", "count_threads"
_lock = threading.Lock()


@functools.cache
def is_enabled() -> bool:
    """Whether the kernel has been tested on this system and jaxlib, and has not been turned off."""
    system, version = (sys.platform, platform.machine()), jaxlib.version.__version__
    wanted = os.environ.get("JAXNET_KERNEL") != "0"
    return wanted and system == ("linux", "x86_64") and version.startswith(ffi.JAXLIBS)


@functools.cache
def host_registers() -> Registers | None:
    """The vector registers to compile for, or None if the kernel cannot run here."""
    if not is_enabled():
        return None
    import llvmlite.binding as llvm

    offered = llvm.get_host_cpu_features()
    return next(
        (registers for registers in (AVX512, AVX2) if all(offered[name] for name in registers.features)), None
    )


@functools.cache
def warm_up() -> None:
    """Start compiling the kernel on a background thread, so that it overlaps with JAX's tracing."""
    if threading.main_thread().is_alive():  # Python starts no threads while it shuts down
        threading.Thread(target=lambda: host_registers() and target("contract"), name="jaxnet-kernel").start()


def target(handler: str) -> str:
    """The name of a handler's FFI target. The first call compiles the kernel."""
    registers = host_registers()
    assert registers is not None
    with _lock:
        engine_for(registers)
    return _name(handler, registers)


def _name(handler: str, registers: Registers) -> str:
    return f"jaxnet_{handler}_{registers.lanes}"


@functools.cache
def engine_for(registers: Registers) -> Any:
    """Compile and register the kernel. The JIT engine owns the machine code, so the cache keeps it alive."""
    import llvmlite.binding as llvm

    code = Code()
    write_multiply(code, registers)
    write_contract(code)
    write_count_threads(code)
    write_all_reduce(code, Vectors(code, registers.lanes))

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    features = ",".join(f"+{name}" for name in registers.features)
    machine = llvm.Target.from_default_triple().create_target_machine("generic", features, opt=1, jit=True)
    module = llvm.parse_assembly(str(code), llvm.create_context())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()  # promotes each `Variable` from the stack to a register
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    for handler in _HANDLERS:
        function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(engine.get_function_address(handler))
        jax.ffi.register_ffi_target(_name(handler, registers), jax.ffi.pycapsule(function), platform="cpu")
    return engine
