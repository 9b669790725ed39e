"""The CUDA driver's side of launch.py: loading a cubin, launching it, and encoding TMA descriptors."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from thinbit.arithmetic import round_up
from thinbit.compat.aten import raw_stream
from thinbit.kernels.jit import compiler
from thinbit.kernels.jit.source import Source
from thinbit.kernels.jit.structs import MAP_BYTES
from thinbit.kernels.jit.targets import architecture_of
from thinbit.measure import cards

ATTRIBUTES = driver.CUlaunchAttributeID


class LoadedFunction:
    def __init__(self, source: Source, device: torch.device) -> None:
        if source.shared_bytes > cards.block_shared_bytes(device):
            raise RuntimeError(
                f"{source.name} needs {source.shared_bytes} bytes of shared memory, more than a block has"
            )
        binary = compiler.cubin(source.text, architecture_of(device))
        self.source, self.index, self.pack = source, device.index, source.arguments.pack
        self.function = _call(driver.cuModuleGetFunction, _call(driver.cuModuleLoadData, binary), source.name.encode())
        if source.shared_bytes:
            option = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(driver.cuFuncSetAttribute, self.function, option, source.shared_bytes)
        if source.shared_bytes or source.beside_gemms:
            option = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            _call(driver.cuFuncSetAttribute, self.function, option, _carveout(device))
        self.attributes: list[Any] = []
        if source.cooperative:
            self._attribute(ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_COOPERATIVE).value.cooperative = 1
        elif cards.capability(device) >= cards.HOPPER:
            overlap = self._attribute(ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
            overlap.value.programmaticStreamSerializationAllowed = 1
        if source.cluster > 1:
            size = self._attribute(ATTRIBUTES.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).value.clusterDim
            size.x, size.y, size.z = source.cluster, 1, 1
        self.config = functools.lru_cache(256)(self._config)

    def __call__(self, blocks: int, /, **arguments: Any) -> None:
        argument = ctypes.c_char_p(self.pack(arguments))
        config = self.config(blocks, raw_stream(self.index))
        _call(driver.cuLaunchKernelEx, config, self.function, ctypes.addressof(argument), 0)

    def bound(self, blocks: int, /, **arguments: Any) -> Callable[[], None]:
        argument = ctypes.c_char_p(self.pack(arguments))
        config, function, index, start = self.config, self.function, self.index, driver.cuLaunchKernelEx
        return lambda: _call(start, config(blocks, raw_stream(index)), function, ctypes.addressof(argument), 0)

    @functools.cached_property
    def resident_clusters(self) -> int:
        source = self.source
        if source.cluster > 1:
            config = self._config(source.cluster, 0)
            config.attrs, config.numAttrs = self.attributes[-1:], 1
            return int(_call(driver.cuOccupancyMaxActiveClusters, self.function, config))
        query = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
        each = _call(query, self.function, source.threads, source.shared_bytes)
        return int(each * torch.cuda.get_device_properties(self.index).multi_processor_count)

    def _attribute(self, kind: Any) -> Any:
        attribute = driver.CUlaunchAttribute()
        attribute.id = kind
        self.attributes.append(attribute)
        return attribute

    def _config(self, blocks: int, stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.source.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.source.shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = self.attributes, len(self.attributes)
        return config


def _carveout(device: torch.device) -> int:
    """The percentage of an SM's shared memory to use. The driver rounds it up to a size that the card offers."""
    if not cards.emulated(device):
        return 100
    own = torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor
    return int(100 * cards.sm_shared_bytes(device) // own)


def encode_map(
    pointer: int, item_bytes: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int], *, swizzled: bool
) -> bytes:
    rank, swizzle = len(sizes), f"{box[0] * item_bytes}B" if swizzled else "NONE"
    types, swizzles = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
    buffer = ctypes.create_string_buffer(MAP_BYTES + 64)
    start = round_up(ctypes.addressof(buffer), 64)
    _call(
        _encode_map,
        ctypes.c_void_p(start),
        int(types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if item_bytes == 1 else types.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16),
        rank,
        ctypes.c_void_p(pointer),
        struct.pack(f"{rank}Q", *sizes),
        struct.pack(f"{rank - 1}Q", *(stride * item_bytes for stride in strides)),
        struct.pack(f"{rank}I", *box),
        struct.pack(f"{rank}I", *[1] * rank),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(swizzles, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    return ctypes.string_at(start, MAP_BYTES)


def _encode_map(*arguments: object) -> tuple[Any]:
    """cuda.bindings has this function too, but does not align its result to the 64 bytes that the driver asks for."""
    return (driver.CUresult(_driver_library().cuTensorMapEncodeTiled(*arguments)),)


@functools.cache
def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    result = function(*arguments)
    if result[0]:
        if result[0] == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # torch has not yet used the GPU from this thread
            torch.cuda.set_device(torch.cuda.current_device())
            torch.cuda.current_stream().query()
            result = function(*arguments)
        if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise torch.OutOfMemoryError(f"{function.__name__}: out of GPU memory")
        if result[0]:
            raise RuntimeError(f"{function.__name__}: {result[0].name}")
    return result[-1]
