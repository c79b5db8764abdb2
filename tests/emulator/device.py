"""Registers the device "emu", and the module `torch.emu` that stands where `torch.cuda` would."""

import contextlib
import types

import torch
from torch import accelerator

from tests.emulator import operators, sparse
from tests.emulator.extension import native


def install(on_report):
    torch.utils.rename_privateuse1_backend("emu")
    native().install(on_report)
    torch._register_device_module("emu", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    operators.install()
    sparse.install()


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return accelerator.current_device_index() if index is None else index


def _device_module():
    generators = [native().default_generator(index) for index in range(native().device_count)]

    def manual_seed_all(seed):
        for generator in generators:
            generator.manual_seed(seed)

    def set_rng_state_all(states):
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)

    module = types.ModuleType("torch.emu")
    vars(module).update(
        _initialized=True,
        _lazy_init=lambda: None,  # without it, PyTorch 2.11 takes the device for unused and skips `synchronize`
        _is_in_bad_fork=lambda: False,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_device_name=lambda device=None: "emulated accelerator",
        device_count=lambda: len(generators),
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(_index(device)),
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: contextlib.nullcontext() if stream is None else stream,
        current_stream=accelerator.current_stream,
        set_stream=accelerator.set_stream,
        synchronize=accelerator.synchronize,
        empty_cache=accelerator.empty_cache,
        mem_get_info=accelerator.get_memory_info,
        memory_stats=accelerator.memory_stats,
        memory_allocated=accelerator.memory_allocated,
        memory_reserved=accelerator.memory_reserved,
        max_memory_allocated=accelerator.max_memory_allocated,
        max_memory_reserved=accelerator.max_memory_reserved,
        reset_peak_memory_stats=accelerator.reset_peak_memory_stats,
        default_generators=tuple(generators),
        manual_seed=lambda seed: generators[_index(None)].manual_seed(seed),
        manual_seed_all=manual_seed_all,
        initial_seed=lambda: generators[_index(None)].initial_seed(),
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
        get_rng_state_all=lambda: [generator.get_state() for generator in generators],
        set_rng_state_all=set_rng_state_all,
    )
    return module
