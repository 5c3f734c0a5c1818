"""A pretend cuda:0 on a CPU build of torch. Values are real, and devices, autocast and streams follow CUDA's rules.

It shows nothing of speed, of TF32's rounding or of how a real allocator fragments. It changes torch for good, so it
needs a process of its own: `PYTHONPATH=tests pytest -p support.pretend_cuda -k cuda`.
"""

import ctypes
import threading
import time
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.utils._device
from torch.utils._pytree import tree_leaves, tree_map

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
MIXING = {"copy_", "to", "_to_copy", "index", "index_put_", "index_put", "type_as", "_has_compatible_shallow_copy_type"}
FLOATS_ONLY = ("upsample_bi", "_upsample_bi", "addmm", "mm", "bmm", "matmul", "linear", "conv", "avg_pool")
FACTORIES = ("tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "linspace", "rand", "randn", "eye")
RUBBISH = 77  # what an asynchronous copy's target holds until the host has waited for it


@dataclass
class Card:
    """What a test may set, and what it may look at. `vars(CARD).update(vars(Card()))` resets it."""

    memory: float = float("inf")  # bytes
    capability: tuple = (7, 5)  # with no bfloat16, which this CPU may only emulate
    has_usable_driver: bool = True
    can_register: bool = True
    is_broken: bool = False  # as after a kernel's fault
    download_seconds: float = 0
    is_initialised: bool = False
    queued_seconds: float = 0  # work that a model has launched, which the next wait for an event has to sit out
    largest_block: int = 0
    pinned_allocations: int = 0
    registered: dict = field(default_factory=dict)  # address: bytes
    direct_uploads: int = 0  # from registered memory
    tf32_products: int = 0


CARD = Card()
_blocks = {}  # address: bytes
_finished = {}  # the last step of each stream that the host has waited for
_local, _lock = threading.local(), threading.RLock()


def used_bytes():
    return sum(_blocks.copy().values())


class Stream:
    def __init__(self, device=None):
        self.seen, self.copies = {self: 0}, []  # the last step of each stream that this one has waited for

    def wait_event(self, event):
        self.seen |= {own: max(step, self.seen.get(own, 0)) for own, step in event.seen.items()}


_DEFAULT = Stream()


def _current():
    return getattr(_local, "stream", _DEFAULT)


@contextmanager
def _using(stream):
    before, _local.stream = _current(), stream
    try:
        yield
    finally:
        _local.stream = before


class Event:
    def __init__(self, blocking=False, enable_timing=False):
        self.seen, self.copies, self.seconds = {}, [], 0

    def record(self):
        with _lock:
            stream = _current()
            self.seen, self.copies, stream.copies = dict(stream.seen), stream.copies, []
            if stream is _DEFAULT:
                self.seconds, CARD.queued_seconds = CARD.queued_seconds, 0

    def synchronize(self):
        time.sleep(self.seconds)
        with _lock:
            _finished.update({stream: max(step, _finished.get(stream, 0)) for stream, step in self.seen.items()})
        with torch.inference_mode():
            while self.copies:
                target, values = self.copies.pop(0)
                target.copy_(values)


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        _allocate(host.untyped_storage())
        with torch.inference_mode(False):  # else a view of a weight cannot share its version counter
            self = cls._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=GPU
            )
        with _lock:
            stream = _current()
            stream.seen[stream] += 1
            self.host, self.written = host, (stream, stream.seen[stream])
        return self

    def __repr__(self):
        return f"OnGpu({self.host!r})"

    def tolist(self):
        return self.host.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        ours = [x for x in leaves if isinstance(x, cls)]
        _check(name, ours, [x for x in leaves if isinstance(x, torch.Tensor)])
        CARD.tf32_products += name in ("mm", "bmm", "matmul") and torch.backends.cuda.matmul.allow_tf32
        if name == "copy_" and args[2:] == (True,) and _is_registered(args[1]):
            CARD.direct_uploads += 1
            _current().copies.append((args[0].host.fill_(RUBBISH), args[1]))
            return args[0]
        if name == "_softmax" and args[2]:  # half to float, which only CUDA has
            args = (cls(args[0].host.float()), args[1], False)
        with torch._C._DisableAutocast():
            result = func(*tree_map(_on_host, args), **tree_map(_on_host, kwargs))
        if name == "copy_":
            return args[0]
        if CPU in [x for x in leaves if isinstance(x, torch.device)]:
            flags = [x for x in args[1:] if isinstance(x, bool)] if name == "to" else []
            return _downloaded(result.clone(), kwargs.get("non_blocking") or True in flags[:1])
        same = {id(x.host): x for x in ours}
        return tree_map(lambda x: (same[id(x)] if id(x) in same else cls(x)) if torch.is_tensor(x) else x, result)


def _on_host(x):
    return x.host if isinstance(x, OnGpu) else CPU if isinstance(x, torch.device) else x


def _check(name, ours, tensors):
    if CARD.is_broken:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    if error := vars(_local).pop("error", None):
        raise RuntimeError(f"CUDA error: {error}")
    if name not in MIXING and any(x.ndim and not isinstance(x, OnGpu) for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
    if name.startswith(FLOATS_ONLY) and not ours[0].is_floating_point():
        raise NotImplementedError(f"\"{name}\" not implemented for '{ours[0].dtype}' on CUDA")
    for writer, step in (x.written for x in ours):
        if step > max(_current().seen.get(writer, 0), _finished.get(writer, 0)):
            raise RuntimeError(f"Race: {name} reads a tensor that another stream may not have written yet")


def _allocate(storage):
    address, size = storage.data_ptr(), storage.nbytes()
    with _lock:
        if address in _blocks or not size:
            return
        if not _is_available():
            raise RuntimeError("The NVIDIA driver on your system is too old")
        if used_bytes() + size > CARD.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        _blocks[address], CARD.largest_block = size, max(size, CARD.largest_block)
        weakref.finalize(storage, _blocks.pop, address)


def _downloaded(values, non_blocking):
    time.sleep(CARD.download_seconds)
    if not non_blocking:
        return values
    CARD.pinned_allocations += 1  # as torch does for such a copy
    _current().copies.append((late := torch.full_like(values, RUBBISH), values))
    return late


def _is_registered(tensor):
    return not tensor.is_cuda and any(0 <= tensor.data_ptr() - start < size for start, size in CARD.registered.items())


def _register(address, size, flags):
    if address in CARD.registered or not CARD.can_register:
        _local.error = "invalid argument"  # CUDA keeps it for this thread, until torch next asks
        return 1
    CARD.registered[address] = size
    return 0


def _unregister(address):
    if CARD.registered.pop(address, None) is None:
        _local.error = "pointer does not correspond to a registered memory region"
        return 713
    return 0


def _is_available():
    CARD.is_initialised = True
    return CARD.has_usable_driver


def _is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _factory(make):
    def made(*args, device=None, pin_memory=False, **kwargs):
        CARD.pinned_allocations += pin_memory
        return OnGpu(make(*args, device="cpu", **kwargs)) if _is_gpu(device) else make(*args, device=device, **kwargs)

    return made


def _to(self, *args, _to=torch.Tensor.to, **kwargs):
    named = {key: value for key, value in kwargs.items() if key != "copy"}
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **named)
    if isinstance(self, OnGpu) or not _is_gpu(device):
        return _to(self, *args, **kwargs)
    moved = OnGpu(_to(self.detach(), dtype or self.dtype, copy=True, memory_format=layout or torch.preserve_format))
    if not non_blocking:
        _finished[moved.written[0]] = moved.written[1]
    return moved


def _install():
    # A CPU build has no device guard for CUDA. It gets the meta device's, which does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * 15).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[14]  # by c10::DeviceType
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.Tensor.to = _to
    torch.utils._device._device_constructors()  # caches the real factories, which `with torch.device("meta")` needs
    for name in FACTORIES:
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.version.cuda = "13.0"
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Event,
        stream=_using,
        cudart=lambda: SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister),
        _lazy_init=lambda: None,
        is_available=_is_available,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        mem_get_info=lambda device=None: (min(CARD.memory, 2**36) - used_bytes(), min(CARD.memory, 2**36)),
        empty_cache=lambda: None,
        get_device_name=lambda device=None: "pretend GPU",
        get_device_capability=lambda device=None: CARD.capability,
        is_bf16_supported=lambda **_: CARD.capability >= (8, 0),
        is_current_stream_capturing=lambda: False,
    )


_install()
