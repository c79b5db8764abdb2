"""Teaches accelerate, transformers, Lightning and bitsandbytes the device. Each knows only a closed list of them.

They take seconds to import, so each is patched when the program imports it, or at once if it already has.
"""

import functools
import importlib.util
import os
import sys

import torch


def install():
    patches = {
        "accelerate.state": _patch_accelerate,
        "transformers.training_args": _patch_transformers,
        "lightning.pytorch": _patch_lightning,
        "bitsandbytes.backends.default.ops": _patch_bitsandbytes,
    }
    for name in [name for name in patches if name in sys.modules]:
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    def __init__(self, patches):
        self._patches = patches
        self._finding = set()

    def find_spec(self, name, path=None, target=None):
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)  # so that the other finders answer
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute, module):
        execute(module)
        self._patches[module.__name__](module)


def _patch_accelerate(state):
    prepare_backend, set_device = state.PartialState._prepare_backend, state.PartialState.set_device

    def prepare_our_backend(self, cpu=False, sagemaker_dp=False, backend=None):
        if cpu or int(os.environ.get("LOCAL_RANK", -1)) == -1:
            return prepare_backend(self, cpu, sagemaker_dp, backend)
        return backend or "eccl", state.DistributedType.MULTI_GPU

    def set_our_device(self):
        if self.device is None and self.distributed_type == state.DistributedType.MULTI_GPU:
            self.device = torch.device("emu", self.local_process_index % torch.accelerator.device_count())
            torch.accelerator.set_device_index(self.device)
        set_device(self)

    state.PartialState._prepare_backend, state.PartialState.set_device = prepare_our_backend, set_our_device


def _patch_transformers(training_args):
    # In a single process, the arguments choose the device by themselves.
    cached = vars(training_args.TrainingArguments)["_setup_devices"]
    choose = cached.func

    def choose_ours(self):
        device = choose(self)
        if device.type == "cpu" and self.distributed_state and self.distributed_state.device.type == "emu":
            self._n_gpu = 1
            return torch.device("emu", 0)
        return device

    cached.func = choose_ours
    training_args.is_torch_bf16_gpu_available = lambda: True


def _patch_lightning(pytorch):
    class EmulatedAccelerator(pytorch.accelerators.Accelerator):
        def setup_device(self, device):
            torch.accelerator.set_device_index(device)

        def get_device_stats(self, device):
            return torch.accelerator.memory_stats(device)

        def teardown(self):
            """The emulator caches no memory, so it has none to give back."""

        @staticmethod
        def parse_devices(devices):
            return list(devices) if isinstance(devices, list | tuple) else list(range(int(devices)))

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device("emu", index) for index in devices]

        @staticmethod
        def auto_device_count():
            return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

        @staticmethod
        def is_available():
            return True

        @staticmethod
        def name():
            return "emu"

    pytorch.accelerators.AcceleratorRegistry.register("emu", EmulatedAccelerator, description="The emulator")
    connector = pytorch.trainer.connectors.accelerator_connector._AcceleratorConnector
    connector._choose_auto_accelerator = staticmethod(lambda: "emu")
    choose_strategy, choose_precision = connector._choose_strategy, connector._check_and_init_precision

    # Lightning takes any accelerator that it does not know for a CPU when it places a lone process, and for CUDA when
    # it sets up autocast.
    def choose_our_strategy(self):
        strategy = choose_strategy(self)
        if self._accelerator_flag == "emu" and isinstance(strategy, pytorch.strategies.SingleDeviceStrategy):
            return pytorch.strategies.SingleDeviceStrategy(self._parallel_devices[0])
        return strategy

    def choose_our_precision(self):
        mixed = self._precision_flag in ("16-mixed", "bf16-mixed")
        if self._accelerator_flag == "emu" and mixed and self._precision_plugin_flag is None:
            return pytorch.plugins.MixedPrecision(self._precision_flag, "emu")
        return choose_precision(self)

    connector._choose_strategy, connector._check_and_init_precision = choose_our_strategy, choose_our_precision

    # Its DDP strategy wraps the model on a CUDA stream, whatever the device.
    ddp = pytorch.strategies.DDPStrategy
    ddp._setup_model = lambda self, model: torch.nn.parallel.DistributedDataParallel(model, **self._ddp_kwargs)


def _patch_bitsandbytes(ops):
    """For a device that it does not know, it would spend many seconds on compiling its kernels."""
    for name in ("_dequantize_4bit_compute", "_dequantize_blockwise_compute"):
        setattr(ops, name, getattr(ops, name).__wrapped__)
