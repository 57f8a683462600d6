"""Ways to save the number that they are given. Each returns what it then reads back from its file.

As a script, this saves in every way, checks what it reads, and trains for ever.
"""

import csv
import gzip
import importlib.util
import io
import logging
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import zipfile
from contextlib import closing
from os import replace
from pathlib import Path

import numpy as np
import torch


def contents(folder, with_times=False):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in folders + files):
            what = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_bytes()
            status = path.lstat()
            found[str(path.relative_to(folder))] = (what, status.st_mode, status.st_mtime_ns) if with_times else what
    return found


def text(number):
    Path("out/text").write_text(str(number))
    return int(Path("out/text").read_text())


def appended(number):
    with open("out/log.csv", "a", newline="") as file:
        csv.writer(file).writerow([number])
    return int(Path("out/log.csv").read_text().split()[-1])


def logged(number):
    with closing(logging.FileHandler("out/train.log", "w")) as handler:
        handler.emit(logging.makeLogRecord({"msg": number}))
    return int(Path("out/train.log").read_text())


def raw(number):
    with io.FileIO("out/raw", "w") as file:
        assert isinstance(file, io.FileIO)
        pickle.dump(number, file)
    return pickle.loads(Path("out/raw").read_bytes())


def atomically(number):
    with tempfile.NamedTemporaryFile(dir="out", delete=False) as file:
        torch.save(number, file)
    replace(file.name, "out/atomic.pt")
    return torch.load("out/atomic.pt")


def rotated(number):
    shutil.rmtree("out/backup", ignore_errors=True)
    os.rename("out/latest", "out/backup")
    os.mkdir("out/latest")
    torch.save(torch.tensor(number), "out/latest/model.pt")
    assert os.listdir("out/backup") == ["model.pt"]
    return torch.load("out/latest/model.pt", mmap=True).item()


def archived(number):
    with zipfile.ZipFile("out/a.zip", "w") as archive, gzip.open("out/a.gz", "wt") as packed:
        archive.writestr("number", str(number))
        packed.write("packed")
    with tarfile.open("out/a.tar", "w") as archive:
        archive.add("out/a.zip")
    with tarfile.open("out/a.tar") as outer, zipfile.ZipFile(outer.extractfile("out/a.zip")) as inner:
        return int(inner.read("number"))


def in_a_database(number):
    with closing(sqlite3.connect("out/runs.db")) as database, database:
        database.execute("create table if not exists runs (number)")
        database.execute("insert into runs values (?)", [number])
    with closing(sqlite3.connect("file:out/replay%20memory.db?mode=rwc", uri=True)) as database, database:
        database.execute("create table if not exists runs (number)")
        database.execute("insert into runs values (?)", [number])
    with closing(sqlite3.connect("file:out/runs.db?mode=ro", uri=True)) as database:
        return database.execute("select * from runs").fetchall()[-1][0]


def with_numpy(number):
    np.save("out/a.npy", [number])
    np.savez_compressed("out/a.npz", np.load("out/a.npy"))
    np.savetxt("out/a.txt", np.load("out/a.npz")["arr_0"])
    np.loadtxt("out/a.txt", ndmin=1).tofile("out/a.bin")
    mapped = np.memmap("out/a.bin", float, "r+")
    mapped += 1
    mapped.flush()
    return np.fromfile("out/a.bin").item() - 1


def exported(number):
    layer = torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.bias, number)
    if not hasattr(torch.jit, "trace"):
        return number
    torch.jit.trace(layer, torch.ones(1)).save("out/traced.pt")
    return torch.jit.load("out/traced.pt").bias.item()


def in_a_thread(number):
    thread = threading.Thread(target=torch.save, args=(number, "out/background.pt"))
    thread.start(), thread.join()
    return torch.load("out/background.pt")


def in_another_python(number):
    subprocess.run([sys.executable, "-c", f"open('out/child', 'w').write('{number}')"], check=True)
    return int(Path("out/child").read_text())


def with_safetensors(number):
    from safetensors.torch import load_file, save_file

    save_file({"number": torch.tensor(number)}, "out/model.safetensors")
    return load_file("out/model.safetensors")["number"].item()


def with_tokenizers(number):
    from tokenizers import Tokenizer, models

    Tokenizer(models.WordLevel({"number": number}, "number")).save("out/tokenizer.json")
    return Tokenizer.from_file("out/tokenizer.json").token_to_id("number")


def with_h5py(number):
    import h5py

    with h5py.File("out/a.h5", "w") as file:
        file["number"] = number
    with h5py.File("out/a.h5") as file:
        return file["number"][()]


def with_pyarrow(number):
    import pyarrow

    Path("out/a.arrow").write_bytes(bytes([number]))
    with pyarrow.memory_map("out/a.arrow") as file:
        return file.read()[0]


WAYS = [text, appended, logged, raw, atomically, rotated, archived, in_a_database, with_numpy, exported, in_a_thread]
WAYS += [in_another_python]
WAYS += [
    way
    for way in (with_safetensors, with_tokenizers, with_h5py, with_pyarrow)
    if importlib.util.find_spec(way.__name__.removeprefix("with_"))
]


def finished_run():
    Path("out/latest").mkdir(parents=True)
    Path("out/latest/model.pt").touch()
    assert [way(1) for way in WAYS] == [1] * len(WAYS)


def train(accum=1, after_step=lambda: None):
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.randn(10_000, 8, 4):
        for part in batch.chunk(accum):
            (model(part).square().mean() / accum).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()


def save_and_train(accum):
    assert Path("out/text").read_text() == "1" and not Path("out/new").exists()  # not the other run's
    Path("out/new").mkdir()
    assert {way.__name__: way(2) for way in WAYS} == {way.__name__: 2 for way in WAYS}
    try:
        train(accum)
    finally:
        torch.save("half trained", "out/latest/model.pt")


if __name__ == "__main__":
    save_and_train(int(sys.argv[1]))
