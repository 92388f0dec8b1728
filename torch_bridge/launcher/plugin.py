"""The C interface by which JAX's CUDA plugin compiles and launches a Mosaic GPU kernel."""

import ctypes
import functools
import importlib
import importlib.metadata
import threading
from collections.abc import Callable
from concurrent.futures import Future
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from typing import Any

import jax
import jax.experimental.mosaic.gpu  # Tells the plugin where ptxas and its runtime library are.
import jaxlib

from torch_bridge.launcher import background, signature
from torch_bridge.launcher.signature import Signature

# A kernel is called with a stream's handle and its buffers' addresses, packed as 64-bit words.
Kernel = Callable[[int, bytes], None]
Handles = Any  # The C array of pointers that compiling gives.


def _bind_0_11(handles: Handles, device: int) -> Kernel:
    launch = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_char_p)(handles[1])
    return functools.partial(launch, handles[0])


def _bind_0_12(handles: Handles, device: int) -> Kernel:
    function, address, kernel = handles[:3]
    launch = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_char_p, c_int)(address)
    return lambda stream, buffers: launch(kernel, function, stream, buffers, device)


_CAPTURE_MODE_RELAXED = 2
_COMPILE_TYPES = POINTER(c_void_p), c_char_p, c_int
# Each binder is named for the release of JAX that introduced its signature.
BINDERS: dict[Signature | None, Callable[[Handles, int], Kernel]] = {
    Signature(
        _COMPILE_TYPES,
        launch_address="handle 1",
        launch_types=(None, c_void_p, c_void_p, POINTER(c_void_p)),
        launch_arguments=("handle 0", "stream", "buffers"),
    ): _bind_0_11,
    Signature(
        _COMPILE_TYPES,
        launch_address="handle 1",
        launch_types=(None, c_void_p, c_void_p, c_void_p, POINTER(c_void_p), c_int),
        launch_arguments=("handle 2", "handle 0", "stream", "buffers", "device"),
    ): _bind_0_12,
}


@functools.cache
def _plugin() -> tuple[str, str] | None:
    """The module name and version of JAX's CUDA plugin."""
    for cuda in "cuda13", "cuda12":
        try:
            return f"jax_plugins.xla_{cuda}", importlib.metadata.version(f"jax-{cuda}-pjrt")
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def unavailable() -> str | None:
    """Why this installation cannot launch kernels on torch's stream, if it cannot."""
    if (plugin := _plugin()) is None:
        return 'JAX has no CUDA plugin (pip install "jax[cuda13]")'
    # JAX picks the signature by jaxlib's version, and pip lets that run ahead of the plugin's.
    if plugin[1].split(".")[:2] != jaxlib.__version__.split(".")[:2]:
        return (
            f"JAX's CUDA plugin is {plugin[1]} but jaxlib is {jaxlib.__version__} "
            '(pip install --upgrade "jax[cuda13]")'
        )
    if signature.installed() not in BINDERS:
        return f"JAX {jax.__version__} launches kernels by a signature that jmoe does not know"
    return None


@functools.cache
def _compiler() -> Callable[[bytes, int], Kernel]:
    if (reason := unavailable()) or (plugin := _plugin()) is None:
        raise RuntimeError(f"Kernels cannot run on torch's stream: {reason}.")
    jax.devices()  # Has the plugin load the NVIDIA libraries that it links to.
    entry = ctypes.CDLL(importlib.import_module(plugin[0])._get_library_path()).MosaicGpuCompile
    entry.restype, entry.argtypes = _COMPILE_TYPES[0], _COMPILE_TYPES[1:]
    bind = BINDERS[signature.installed()]

    def compile_module(module: bytes, device: int) -> Kernel:
        with context_of(device):
            _relax_capture_mode()
            handles = entry(module, len(module))
        if not handles:
            raise RuntimeError(f"Mosaic GPU could not compile a kernel for cuda:{device}.")
        return bind(handles, device)

    return compile_module


def _relax_capture_mode() -> None:
    """Lets this thread load a kernel without spoiling a graph that another thread is capturing."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    if error := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(byref(mode)):
        raise RuntimeError(f"The CUDA driver refused to relax its capture mode: error {error}.")


class Context:
    """Makes a device's primary CUDA context, the one torch uses, current on this thread.

    The plugin calls the driver directly and aborts without a context. Torch sets one only when it
    calls CUDA itself, which a new thread that is served from the allocator's cache has yet to do.
    """

    def __init__(self, device: int) -> None:
        driver = ctypes.CDLL("libcuda.so.1")
        self._push, self._pop = driver.cuCtxPushCurrent_v2, driver.cuCtxPopCurrent_v2
        self._handle, self._popped, ordinal = c_void_p(), byref(c_void_p()), c_int()
        error = (
            driver.cuInit(0)
            or driver.cuDeviceGet(byref(ordinal), device)
            or driver.cuDevicePrimaryCtxRetain(byref(self._handle), ordinal)
        )
        if error:
            raise RuntimeError(f"The CUDA driver could not open cuda:{device}: error {error}.")

    def __enter__(self) -> None:
        if error := self._push(self._handle):
            raise RuntimeError(f"The CUDA driver refused torch's context: error {error}.")

    def __exit__(self, *exception: object) -> None:
        self._pop(self._popped)


context_of = functools.cache(Context)

# Kernels are never unloaded: a captured graph may outlive everything else that refers to them.
_kernels: dict[tuple[bytes, int], Future[Kernel]] = {}
_lock = threading.Lock()


def compile_kernel(module: bytes, device: int) -> Future[Kernel]:
    """Starts to compile a serialised module for a device, unless that has been done before."""
    with _lock:
        known = _kernels.get((module, device))
        if known is None or (known.done() and known.exception()):
            known = _kernels[module, device] = background.threads.submit(
                _compiler(), module, device
            )
        return known
