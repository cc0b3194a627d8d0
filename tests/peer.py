"""A second process that runs what a test sends it."""

import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import nkcore as nk
from nkcore._sharing import server

PATIENCE = 60  # As in `support`, which imports Numba and would slow every child down.
kept = {}


def serve(connection):
    while (request := connection.recv()) is not None:
        function, arguments = request
        try:
            connection.send((True, function(*arguments)))
        except Exception as error:
            connection.send((False, error))
        del request, arguments


class Peer:
    def __init__(self, method="spawn"):
        context = multiprocessing.get_context(method)
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, function, *arguments):
        self.connection.send((function, arguments))

    def result(self):
        assert self.connection.poll(4 * PATIENCE)
        succeeded, value = self.connection.recv()
        if not succeeded:
            raise value
        return value

    def __call__(self, function, *arguments):
        self.start(function, *arguments)
        return self.result()

    def exit(self):
        self.connection.send(None)
        self.process.join(PATIENCE)
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join(PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self.process.close()
        self.connection.close()


def values(*arrays):
    return [array.to_numpy().tolist() for array in arrays]


def echo(obj):
    return obj


def keep(obj):
    kept["object"] = obj


def take():
    return kept.pop("object")


def drop():
    kept.clear()


def kept_values():
    return values(kept["object"])


def fill_after(array, event, value):
    stream = nk.device().stream()
    if event is not None:
        stream.wait(event)
    nk.fill(array, value, stream=stream)
    return stream.record()


def sevens(held=False):
    stream = nk.device().stream()
    if held:
        kept["latch"] = nk.Latch(stream, timeout=PATIENCE)
    return nk.full(10, 7, stream=stream)


def copy_behind_a_latch(array):
    stream = nk.device().stream()
    kept["latch"] = nk.Latch(stream, timeout=PATIENCE)
    kept["object"] = array.copy(stream=stream)


def release():
    kept.pop("latch").release()


def put_values(array, queue):
    queue.put(array[::-1].copy())


def keep_reply(message):
    keep(pickle.loads(message)[1])


def fill_kept_and_synchronize(value):
    with kept.pop("object") as array:
        nk.fill(array, value)
        array.synchronize()


def count_up(array, last):
    for value in range(last + 1):
        nk.fill(array, value)


def counted_up(last):
    count_up(array := nk.empty(1 << 26, "u1"), last)
    return array


def open_on_four_threads(message):
    def open_often(_):
        total = 0
        for _ in range(50):
            with pickle.loads(message) as array:
                total += array.to_numpy().sum()
        return total

    with ThreadPoolExecutor(4) as threads:
        return sum(threads.map(open_often, range(4)))


def attach_and_keep(name):
    kept["object"] = nk.attach(name)


def attach_often(name, times):
    return [nk.attach(name).to_numpy().tolist() for _ in range(times)]


def share_sevens(name):
    nk.share(sevens(), name)


def share_from_a_pool(name):
    kept["pool"] = nk.Pool()
    kept["share"] = nk.share(nk.zeros(4, memory=kept["pool"]), name)


def unshare_once_asked():
    """The bytes that are still in use."""
    if any(client.holder for client in list(server.running[0]._clients.values())):
        kept["share"].close()
    stats = kept["pool"].stats()
    return stats.live + stats.pending


def listen(name):
    kept["object"] = nk.Channel.listen(name)


class Fatal:
    """Ends the process that unpickles it."""

    def __reduce__(self):
        return os._exit, (3,)
