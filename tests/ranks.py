"""Real processes for tests. A pool stays up between tests, so that a multi-rank test costs milliseconds."""

import gc
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from tests import devices

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = ["torch", "torch._dynamo", "zeroshard", "pytest"]
_CONTEXT.set_forkserver_preload(_PRELOADED)


def preload_what_tests_import():
    """Before any rank starts. Each new pool would otherwise spend seconds on importing these."""
    libraries = ["transformers.modeling_utils", "transformers.trainer", "peft", "lightning.pytorch"]
    wanted = [name for name in libraries if name in sys.modules]
    compiler = ["torch._inductor.compile_fx"] * ("peft" in wanted)  # which importing bitsandbytes brings in
    _CONTEXT.set_forkserver_preload(_PRELOADED + wanted + compiler)


class RankPools:
    """One pool for each size and device. Those that have been idle the longest end, to bound the memory."""

    _MOST_PROCESSES = 11

    def __init__(self):
        self._pools = {}  # in the order of their last use

    def get(self, size, device="cpu"):
        pool = self._pools.pop((size, device), None) or RankPool(size, device)
        while self._pools and size + sum(each.size for each in self._pools.values()) > self._MOST_PROCESSES:
            self._pools.pop(next(iter(self._pools))).close()
        self._pools[size, device] = pool
        return pool

    def close(self):
        for pool in self._pools.values():
            pool.close()


class RankPool:
    def __init__(self, size, device="cpu"):
        devices.require(device)
        self.size, self.device = size, device
        self._processes = []

    def run(self, function, *args, timeout=120, **kwargs):
        """Call a module-level function on every rank, and return the results by rank. Any failure restarts the pool."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, args, kwargs))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
                ready = wait(waiting, max(deadline - time.monotonic(), 0))
                if not ready:
                    self._dump_stacks()
                    raise TimeoutError(f"Only ranks {sorted(results)} of {self.size} finished in {timeout} s")
                for pipe in ready:
                    rank = self._pipes.index(pipe)
                    failure, results[rank] = pickle.loads(pipe.recv_bytes())
                    if failure:
                        raise AssertionError(f"Rank {rank} failed:\n{failure}")
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.size)]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._processes = []

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes = []
        for rank in range(self.size):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, self.size, self._folder.name, self.device, theirs)
            process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def _dump_stacks(self):
        for process in self._processes:
            os.kill(process.pid, signal.SIGUSR1)
            time.sleep(0.3)
        for path in sorted(Path(self._folder.name).glob("stacks-*")):
            print(f"--- {path.name}\n{path.read_text()}", file=sys.stderr)


def _serve(rank, size, folder, device, pipe):
    import faulthandler

    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, Path(folder, f"stacks-{rank}").open("w"))  # noqa: SIM115
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    devices.join(rank, size, folder, device)
    gc.freeze()  # `shard` collects garbage, and need not look through PyTorch each time
    modules = len(sys.modules)
    while True:
        function, args, kwargs = pipe.recv()
        if len(sys.modules) > modules + 50:  # nor through a library that a test has imported since
            modules = len(sys.modules)
            gc.collect()
            gc.freeze()
        try:
            answer = dumps((None, function(*args, **kwargs)))
            faults = devices.faults()
            assert not faults, "\n".join(map(str, faults))
        except BaseException:
            answer = pickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(answer)


def dumps(value):
    """As `pickle.dumps`, but plain tensors go as arrays: otherwise each one costs a `torch.save` and a `torch.load`.

    Tensors on a device arrive on the CPU.
    """
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta:
            return torch.Tensor.detach, (value.detach().cpu(),)
        if type(value) is not torch.Tensor or value.dtype != torch.float32 or value.layout != torch.strided:
            return NotImplemented
        if not value.is_cpu or not value.is_contiguous() or value.requires_grad or vars(value):
            return NotImplemented
        return _tensor, (value.clone().numpy(),)


def _tensor(array):
    return torch.from_numpy(array).clone()


def torchrun(script, *args, ranks=2, options=(), timeout=120, env=None, device="cpu"):
    """Run a script as users do. Returns the finished process, with both of its streams in `stdout`."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    devices.require(device)
    emulated = ["-m", "tests.emulator"] if device == "emu" else []
    command += [f"--nproc-per-node={ranks}", *options, *emulated, str(script), *map(str, args)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **(env or {})}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as job:
        try:
            output, _ = job.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun then ends its ranks
            raise TimeoutError(job.communicate()[0]) from None
    return subprocess.CompletedProcess(command, job.returncode, output)
