"""What a worker process does: answer the trainer's requests, one at a time."""

import faulthandler
import os
import pickle
import random
import socket
import sys
import time
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

from voxfeed.errors import WorkerError
from voxfeed.util import compat
from voxfeed.workers import failures
from voxfeed.workers.channel import Channel, Kind, Message
from voxfeed.workers.growth import Gauge, Growth, GrowthWatch
from voxfeed.workers.package import UserCode, unpack
from voxfeed.workers.pickling import TO_TRAINER, dumps, note_inherited_classes
from voxfeed.workers.relay import Relay


class Worker:
    """`code` is what a fork of the trainer has inherited, or else the descriptor of a package."""

    def __init__(self, connection: socket.socket, code: UserCode | int) -> None:
        connection.set_inheritable(False)
        self._contents = code if isinstance(code, UserCode) else UserCode(None)
        self._package = code if isinstance(code, int) else -1
        if isinstance(code, int):
            sys.modules["__main__"] = ModuleType("__main__")
            warnings.simplefilter("default")  # the trainer's own filters decide
        else:
            note_inherited_classes()
        faulthandler.enable(2, all_threads=False)
        torch.set_num_threads(1)
        self._channel = Channel(connection)
        self._relay = Relay(self._channel)
        self._gauge = Gauge(resets_peak=True)
        self._watch = GrowthWatch(self._gauge)
        self._growth: Growth | None = None
        self._watched_call: tuple[str, int, float] | None = None

    def serve(self) -> None:
        """Returns when the trainer hangs up."""
        try:
            self._channel.send(Kind.RESULT, pickle.dumps(os.getpid()))
            while True:
                self._handle(self._channel.receive())
                if self._watched_call:  # now, while the trainer is busy with the result
                    self._growth, self._watched_call = self._watch.note_call(*self._watched_call), None
        except (EOFError, ConnectionError):
            return

    def _handle(self, request: Message) -> None:
        buffers = [np.empty(size, np.uint8) for size in request.sizes]
        if buffers:
            self._channel.fill(buffers)
        if request.kind == Kind.LOAD:
            self._answer(self._load)
        elif request.kind == Kind.INITIALIZE:
            self._answer(self._initialize, *pickle.loads(request.payload))
            self._watch = GrowthWatch(self._gauge)  # loading the code is not growth
        else:
            self._answer(self._call, request.payload, buffers)

    def _answer(self, action: Callable[..., tuple[Kind, Any]], *arguments: Any) -> None:
        self._gauge.start()
        started = time.perf_counter()
        with self._relay:
            try:
                kind, value = action(*arguments)
                seconds = time.perf_counter() - started
                payload, buffers = _dump_result(value)
            except SystemExit:
                raise
            except BaseException as error:
                kind, payload, buffers, seconds = Kind.FAILURE, failures.pack(error), [], 0.0
        self._channel.send(kind, payload, buffers, peak_bytes=self._gauge.peak(), seconds=seconds)

    def _load(self) -> tuple[Kind, Any]:
        try:
            self._contents = unpack(self._package)
        except (Exception, SystemExit) as error:
            return Kind.REFUSED, f"it cannot be unpickled in a worker ({type(error).__name__}: {error})"
        return Kind.RESULT, None

    def _initialize(self, number: int, workers: int) -> tuple[Kind, Any]:
        """Seed and describe this worker exactly as torch's DataLoader does."""
        _, dataset, worker_init_fn, base_seed = self._contents
        seed = base_seed + number
        torch.set_num_threads(1)
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(compat.numpy_seed_of_worker(base_seed, number))
        compat.set_worker_info(compat.worker_info(number, workers, seed, dataset))
        if worker_init_fn is not None:
            worker_init_fn(number)
        return Kind.RESULT, None

    def _call(self, payload: bytes, buffers: list[np.ndarray]) -> tuple[Kind, Any]:
        try:
            function, argument, step, samples, growth_limit = pickle.loads(payload, buffers=buffers)
        except Exception as error:
            return Kind.REFUSED, f"its argument cannot be unpickled in a worker ({type(error).__name__}: {error})"
        if growth_limit is not None:
            if self._growth:
                return Kind.GROWN, tuple(self._growth)
            self._watched_call = step, samples, growth_limit
        return Kind.RESULT, function(self._contents.code, argument)


def _dump_result(value: Any) -> tuple[bytes, list[np.ndarray]]:
    try:
        return dumps(value, TO_TRAINER)
    except Exception as error:
        raise WorkerError(
            f"The result cannot be sent back from its worker process ({type(error).__name__}: {error}). "
            'Return arrays, tensors and plain values, or pass workers="threads".'
        ) from error
